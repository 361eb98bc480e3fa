"""The checkpoint folder, and the proof that all nodes have the same one."""

import pytest

from support.gang import NO_CHECK, TRAIN, exit_codes, python

SHARED = "BATCHGANG_SHARED_DIR"


def on_mounts(gang, variable, mounts):
    return [
        gang.node(node, len(mounts), TRAIN, *NO_CHECK, env={variable: str(gang.folder / mount)})
        for node, mount in enumerate(mounts)
    ]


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


@pytest.mark.parametrize(
    ("mounts", "blame"),
    [("aab", ("bad_node", 75, [(2, None)])), ("ab", ("misconfigured", 78, [(1, None)]))],
)
def test_a_node_that_does_not_see_it_stops_the_job_before_training(gang, mounts, blame):
    runs = on_mounts(gang, SHARED, mounts)
    assert set(exit_codes(runs)) == {blame[1]}
    assert gang.blame == blame
    assert "training" not in runs[0].output
    assert list((gang.folder / "a/checkpoints/job-1").iterdir()) == []


def test_a_folder_of_the_users_own_that_is_not_shared_gets_a_warning(gang):
    runs = on_mounts(gang, "BATCHGANG_CHECKPOINT_DIR", "ab")
    assert exit_codes(runs) == [0, 0]
    assert "is not shared with node 1" in runs[0].output


def test_without_a_shared_file_system_a_batch_job_is_told_so(gang):
    on_batch = gang.node(0, 1, TRAIN, *NO_CHECK)
    assert on_batch.wait() == 0
    assert "checkpoints will not outlive this attempt" in on_batch.output
    here = gang.local(1, TRAIN, *NO_CHECK)
    assert here.wait() == 0
    assert "outlive" not in here.output
