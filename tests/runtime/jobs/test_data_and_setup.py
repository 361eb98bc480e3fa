"""--data and --setup on real nodes. tests/runtime/workers has the cases of the cache."""

import signal
import uuid

from support.gang import NO_CHECK, NOTHING, TRAIN


def test_nodes_share_a_users_folder_and_leave_it_as_it_was(gang, aws, iam):
    bucket, s3 = f"data-{uuid.uuid4().hex}", aws.client("s3")
    s3.create_bucket(Bucket=bucket)
    iam.allow(["s3:GetObject", "s3:ListBucket"], f"arn:aws:s3:::{bucket}*")  # it is the user's own
    s3.put_object(Bucket=bucket, Key="set/sub/a", Body=b"from S3\n")
    env = {name: value for name, value in aws.env.items() if name.startswith("AWS_")}
    env["BATCHGANG_SCRATCH_DIR"] = str(gang.folder / "scratch")
    options = "--data", f"data=s3://{bucket}/set", "--setup", "cat data/sub/a"
    for _ in range(2):
        run = gang.local(2, ["cat", "data/sub/a"], *NO_CHECK, *options, env=env)
        assert run.wait() == 0, run.output
        assert "[setup 1] from S3" in run.output and "[rank 1] from S3" in run.output
        assert not (gang.folder / "data").exists() and not (gang.folder / "batchgang-runs").exists()
    assert aws.calls("s3:GetObject").total() == 1


def test_what_setup_leaves_running_is_stopped_before_the_ranks(gang):
    setup = 'echo "$NODE_RANK of $GROUP_WORLD_SIZE"; sleep 600 & echo $! > pid-$NODE_RANK'
    is_gone = ["sh", "-c", "! kill -0 $(cat pid-$NODE_RANK)"]
    run = gang.local(2, is_gone, *NO_CHECK, "--setup", setup)
    assert run.wait() == 0, run.output
    assert "[setup 1] 1 of 2" in run.output and "--setup left running" in run.output


def test_a_failed_setup_ends_the_job_with_its_output_and_no_secret(gang):
    setup = 'echo "bad token $HF_TOKEN" >&2; exit 3'
    run = gang.single(TRAIN, *NO_CHECK, "--setup", setup, env={"HF_TOKEN": "hush-4f1c9a"})
    assert run.wait() == 78 and "training" not in run.output
    assert "--setup exited with code 3" in run.verdict and "bad token ${HF_TOKEN}" in run.verdict
    assert "hush" not in gang.report_file.read_text()


def test_setup_has_a_deadline_even_if_it_ignores_sigterm(gang):
    setup = "trap '' TERM; echo stuck; sleep 600"
    run = gang.single(NOTHING, *NO_CHECK, "--setup", setup, "--setup-timeout", "1")
    assert run.wait() == 78
    assert "raise --setup-timeout" in run.verdict and "stuck" in run.verdict


def test_a_cancelled_job_stops_its_setup(gang):
    run = gang.single(TRAIN, *NO_CHECK, "--setup", "sleep 600 & echo up; wait")
    run.wait_for("[setup 0] up")
    run.signal(signal.SIGTERM)
    assert run.wait() == 143 and "training" not in run.output
