"""The checkpoint folder, and the proof that all nodes have the same one."""

from support.gang import NO_CHECK, TRAIN, exit_codes, python

SHARED = "BATCHGANG_SHARED_DIR"


def test_the_folder_is_proved_shared_and_outlasts_an_attempt(gang):
    code = "f = os.environ['BATCHGANG_CHECKPOINT_DIR']; print(os.listdir(f)); open(f + '/a', 'w')"
    env = {SHARED: str(gang.folder / "efs")}
    first = gang.nodes(2, python(code), *NO_CHECK, env=env)
    assert exit_codes(first) == [0, 0]
    assert "efs/checkpoints/job-1, which all 2 nodes see\n" in first[0].output
    second = gang.node(0, 1, python(code), *NO_CHECK, env={**env, "AWS_BATCH_JOB_ATTEMPT": "2"})
    assert second.wait() == 0
    assert "it holds earlier ones" in second.output
    assert "['a']" in second.output


def test_without_a_shared_file_system_a_batch_job_is_told_so(gang):
    on_batch = gang.node(0, 1, TRAIN, *NO_CHECK)
    assert on_batch.wait() == 0
    assert "checkpoints will not outlive this attempt" in on_batch.output
    here = gang.local(1, TRAIN, *NO_CHECK)
    assert here.wait() == 0
    assert "outlive" not in here.output
