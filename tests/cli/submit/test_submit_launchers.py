"""`submit` settles a launch line before it sends anything."""

import json
import shutil

import pytest

from support.gang import SCRIPTS
from support.in_process import command_in
from support.wheels import write_wheel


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


def test_a_script_is_settled_as_a_launch_line_is(aws, submit):
    (aws.folder / "run.sh").write_text("cd . && A=1 torchrun --standalone \\\n  train.py\n")
    done = submit(["bash", "run.sh"], "--dry-run")
    assert sent_variables(done)["BATCHGANG_STARTS_LAUNCHER"] == "1"
    assert "correcting torchrun --standalone: the job has 2 nodes" in done.stderr


def test_sbatch_lines_are_defaults(aws, monkeypatch, capsys):
    (aws.folder / "a.sbatch").write_text("#SBATCH -N 3 -t 2:00:00 -J 'my run'\nsrun python t.py\n")

    def sent(*flags):
        words = "submit", "--fleet", "gpu", "--dry-run", *flags, "--", "bash", "a.sbatch"
        job = json.loads(command_in(aws.folder, monkeypatch, capsys)(*words).stdout)["submit_job"]
        limit_s = job["timeout"]["attemptDurationSeconds"]
        return job["nodeOverrides"]["numNodes"], limit_s, job["jobName"]

    assert sent() == (3, 7200, "my-run")
    assert sent("--nodes", 1, "--timeout", "1h", "--name", "b") == (1, 3600, "b")


@pytest.mark.parametrize(
    ("file", "text", "line"),
    [
        ("needs.txt", "numpy\ntorch==2.1.0+cu121  # old", "python train.py"),
        ("pyproject.toml", "[project]\ndependencies = ['torch<2']", "uv run train.py"),
        ("uv.lock", "[[package]]\nname = 'torch'\nversion = '2.1.0'", "uv run train.py"),
    ],
)
def test_another_torch_is_refused_with_nothing_sent(aws, submit, file, text, line):
    for name, content in {"needs.txt": "", "pyproject.toml": "[project]", file: text}.items():
        (aws.folder / name).write_text(content)
    done = submit(line.split(), "--detach", "--requirements", "needs.txt")
    assert done.returncode == 78 and f"{file} asks for torch" in done.stderr
    assert "set `base` under [images.gpu]" in done.stderr
    assert not aws.calls("batch:SubmitJob")


def test_a_submitted_sbatch_file_trains_among_its_projects_packages(aws):
    write_wheel(aws.folder / "wheels", "tiny", needs=["torch"])
    shutil.copy(SCRIPTS / "gang_member.py", aws.folder)
    (aws.folder / "pyproject.toml").write_text(
        "[project]\nname = 'a'\nversion = '1'\ndependencies = ['tiny']\n"
        "[tool.uv]\nno-index = true\nfind-links = ['wheels']\n"
    )
    (aws.folder / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --nodes=2\nset -e\npython -c 'import tiny'\n"
        "srun uv run torchrun --standalone gang_member.py job\n"
    )
    done = aws.run("submit", "--fleet", "cpu", "--check", "off", "--", "sbatch", "job.sbatch")
    assert done.returncode == 0 and "job: rank 0 of 2" in done.stdout, done.stdout + done.stderr


def test_a_submitted_launcher_runs_once_on_each_node_with_its_own_rank(aws):
    (aws.folder / "torchrun").write_text('#!/bin/sh\necho started "$@"\n')
    (aws.folder / "torchrun").chmod(0o755)
    line = ["./torchrun", "--standalone", "--nproc_per_node=3", "train.py"]
    done = aws.run("submit", "--fleet", "cpu", "--nodes", 2, "--check", "off", "--", *line)
    assert done.returncode == 0, done.stdout + done.stderr
    for node in (0, 1):
        assert done.stdout.count(f"started --nnodes=2 --nproc_per_node=3 --node_rank={node} ") == 1


@pytest.mark.parametrize("text", ["[[project]]", "[project]\ndependencies = 3"])
def test_a_project_of_a_wrong_shape_is_left_to_uv(aws, submit, text):
    (aws.folder / "pyproject.toml").write_text(text)
    assert submit(["ls"], "--dry-run", "--requirements", "pyproject.toml").returncode == 0
