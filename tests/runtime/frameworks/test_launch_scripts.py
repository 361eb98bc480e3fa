"""Shell scripts and sbatch files with real launchers and real ranks."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from support.framework_runs import EXAMPLES, assert_one_gang, library_variables, observed
from support.gang import NO_CHECK, SCRIPTS

SBATCH = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=2\n#SBATCH -p gpu\n"


def run_script(gang, text, *options, env=None):
    shutil.copy(SCRIPTS / "gang_member.py", gang.folder / "member.py")
    (gang.folder / "run.sh").write_text(text)
    env = env or library_variables(gang)
    run = gang.local(2, ["bash", "run.sh"], *NO_CHECK, *options, env=env)
    run.wait()
    return run


def group_of(run, name):
    """Its size and its store's port, if each of its ranks has reported once."""
    found = re.findall(rf"{name}: rank (\d+) of (\d+) at (\d+)", run.output)
    assert found and sorted(int(each[0]) for each in found) == list(range(len(found))), run.output
    [(size, port)] = {each[1:] for each in found}
    assert int(size) == len(found)
    return int(size), port


def test_a_one_machine_script_runs_each_launch_as_one_gang_on_a_fresh_store(gang):
    text = """set -eu
export MASTER_ADDR=localhost MASTER_PORT=29500 PYTHONPATH=.
python -c 'print("prepared")'
torchrun --standalone --nproc_per_node="${GPUS:-2}" member.py first
A=b accelerate launch --cpu --num_processes 1 member.py second
"""
    run = run_script(gang, text)
    assert run.process.returncode == 0, run.output
    (first, port), (second, other_port) = group_of(run, "first"), group_of(run, "second")
    assert (first, second, run.output.count("] prepared")) == (4, 2, 2) and port != other_port
    assert run.output.count("correcting torchrun --standalone: the job has 2 nodes") == 1


def test_a_failed_launch_is_named_and_is_no_success_though_the_script_would_go_on(gang):
    launch = "torchrun --standalone member.py"
    run = run_script(gang, f"{launch} first\n{launch} second crashes\ntouch went-on")
    assert group_of(run, "first")[0] == 2
    assert gang.blame == ("failed", 1, [(1, 1)]), run.output
    assert "ValueError: second went wrong" in run.verdict
    assert not (gang.folder / "went-on").exists()


def test_a_hang_in_a_later_launch_is_named(gang):
    launch = "torchrun --standalone member.py"
    run = run_script(gang, f"{launch} first\n{launch} second hangs", "--hang-timeout", "5")
    assert gang.blame[::2] == ("hung", [(1, 1)]), run.output
    assert "member.py:18" in run.verdict


def test_an_sbatch_file_forms_one_gang_with_srun_python_and_with_srun_torchrun(gang):
    text = f"""{SBATCH}
module load cuda
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=$(srun --nodes=1 --ntasks=1 -w "$head" hostname --ip-address)
export MASTER_PORT=$((10000 + RANDOM % 1000))
srun python member.py tasks
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 1 --rdzv_id $RANDOM \\
  --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:29500 member.py launched
srun -N1 -n1 echo only once
"""
    run = run_script(gang, text)
    assert run.process.returncode == 0, run.output
    assert (group_of(run, "tasks")[0], group_of(run, "launched")[0]) == (4, 2)
    assert "correcting srun's 2 tasks a node: a launcher runs once on each" in run.output
    assert "`module load cuda` does nothing" in run.output
    assert "mean nothing here: --partition" in run.output
    assert run.output.count("] only once") == 1


@pytest.mark.parametrize(
    "how",
    [
        "from torch.distributed.run import main; main(['--nproc_per_node', '1', *words])",
        "subprocess.run([sys.executable, *words], check=True)",
    ],
)
def test_a_front_end_forms_one_gang_however_it_starts_its_trainer(gang, how):
    """Two ways of TRL's."""
    trainer = gang.folder / "trl/scripts/sft.py"
    trainer.parent.mkdir(parents=True)
    shutil.copy(SCRIPTS / "gang_member.py", trainer)
    front_end = f"import subprocess, sys\nwords = [{str(trainer)!r}, 'sft']\n{how}"
    Path(gang.program("trl", "")).write_text(f"#!{sys.executable}\n{front_end}")
    run = gang.local(2, ["trl", "sft"], *NO_CHECK)
    assert run.wait() == 0 and group_of(run, "sft")[0] == 2, run.output
    assert "WARNING" not in run.verdict


def test_a_task_of_sruns_that_fails_is_named(gang):
    run = run_script(gang, f"{SBATCH}srun python member.py tasks crashes\necho done")
    assert gang.blame == ("failed", 1, [(0, 1)]), run.output
    assert "ValueError: tasks went wrong" in run.verdict


@pytest.mark.slow
def test_lightning_detects_slurm_and_forms_one_gang(gang):
    text = f"{SBATCH}srun python {EXAMPLES / 'lightning/train.py'}"
    run = run_script(gang, text, env=observed(gang))
    assert run.process.returncode == 0, run.output
    assert_one_gang(gang, world_size=4)
