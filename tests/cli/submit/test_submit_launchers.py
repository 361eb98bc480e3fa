"""`submit` settles a launch line before it sends anything."""

import json

import pytest

from support.in_process import command_in


@pytest.fixture
def submit(aws, monkeypatch, capsys, tmp_path_factory):
    (aws.folder / "train.py").touch()
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
    run = command_in(aws.folder, monkeypatch, capsys)
    return lambda line, *flags: run("submit", "--fleet", "gpu", "--nodes", 2, *flags, "--", *line)


def sent_variables(done):
    [override] = json.loads(done.stdout)["submit_job"]["nodeOverrides"]["nodePropertyOverrides"]
    return {each["name"]: each["value"] for each in override["containerOverrides"]["environment"]}


def test_nodes_are_told_in_advance_what_the_launcher_needs(submit):
    done = submit(["torchrun", "--standalone", "--nproc_per_node=4", "train.py"], "--dry-run")
    given = sent_variables(done)
    assert (given["BATCHGANG_PER_NODE"], given["BATCHGANG_PROCS"]) == ("1", "4")
    assert "correcting torchrun --standalone: the job has 2 nodes" in done.stderr
    assert "leaves 4 of each node's 8 GPUs idle" in done.stderr


@pytest.mark.parametrize(
    ("line", "flags", "said"),
    [
        ("torchrun --nnodes 8 --node_rank 0", [], "--nnodes 8 contradicts the job"),
        ("accelerate launch --config_file a.yaml", [], "num_machines=4 in a.yaml contradicts"),
        ("torchrun --nproc_per_node=8", ["--env", "CUDA_VISIBLE_DEVICES=0,1"], "node's 2 GPUs"),
        ("deepspeed", ["--local-rank-arg", "dash"], "only --local_rank"),
    ],
)
def test_a_contradiction_is_refused_with_nothing_sent(aws, submit, line, flags, said):
    (aws.folder / "a.yaml").write_text("distributed_type: MULTI_GPU\nnum_machines: 4\n")
    done = submit([*line.split(), "train.py"], "--detach", *flags)
    assert done.returncode == 78
    assert said in done.stderr
    assert not aws.calls("s3:PutObject")
    assert not aws.calls("batch:SubmitJob")


def test_accelerates_default_config_stays_behind_and_the_user_is_told(
    submit, monkeypatch, tmp_path_factory
):
    home = tmp_path_factory.mktemp("hub")
    monkeypatch.setenv("HF_HOME", str(home))
    (home / "accelerate").mkdir()
    (home / "accelerate/default_config.yaml").write_text("num_machines: 4\n")
    done = submit(["accelerate", "launch", "train.py"], "--dry-run")
    assert "BATCHGANG_PROCS" not in sent_variables(done)
    assert "default_config.yaml stays on this machine" in done.stderr


def test_a_launcher_in_an_uploaded_script_gets_a_warning_without_per_node(aws, submit):
    (aws.folder / "run.sh").write_text("# torchrun x\ncd . && A=1 deepspeed \\\n  train.py\n")
    assert "seems to start deepspeed" in submit(["bash", "run.sh"], "--dry-run").stderr
    assert "seems to" not in submit(["bash", "run.sh"], "--dry-run", "--per-node").stderr


def test_a_submitted_launcher_runs_once_on_each_node_with_its_own_rank(aws):
    (aws.folder / "torchrun").write_text('#!/bin/sh\necho started "$@"\n')
    (aws.folder / "torchrun").chmod(0o755)
    line = ["./torchrun", "--standalone", "--nproc_per_node=3", "train.py"]
    done = aws.run("submit", "--fleet", "cpu", "--nodes", 2, "--check", "off", "--", *line)
    assert done.returncode == 0, done.stdout + done.stderr
    for node in (0, 1):
        assert done.stdout.count(f"started --nnodes=2 --nproc_per_node=3 --node_rank={node} ") == 1
