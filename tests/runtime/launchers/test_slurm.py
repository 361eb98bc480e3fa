"""What #SBATCH lines and srun's flags mean. The expected values follow Slurm's manual pages."""

import pytest

from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.scripts import read_script
from batchgang_runtime.launchers.slurm_allocation import (
    Allocation,
    Request,
    allocation_of,
    job_variables,
    request_of,
)
from batchgang_runtime.launchers.slurm_steps import plan_step
from batchgang_runtime.launchers.topology import Shape
from batchgang_runtime.model.errors import ConfigError


def script_with(*flags, after=""):
    text = "".join(f"#SBATCH {each}\n" for each in flags) + after
    return read_script(["sh", "-c", f"#!/bin/bash\n{text}"], Surroundings({}))


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        *[("30", 1800), ("30:15", 1815), ("1:02:03", 3723), ("0", None), ("UNLIMITED", None)],
        *[("1-2", 93600), ("1-2:30", 95400), ("1-00:00:05", 86405)],
    ],
)
def test_times(time, seconds):
    assert request_of(script_with(f"-t {time}")).seconds == seconds


def test_only_lines_before_the_first_command_count_and_the_last_wins():
    after = "##SBATCH -N 9\n\n#SBATCH --nodes 4  # or more\ndate\n#SBATCH --nodes=8"
    assert request_of(script_with("-N2", '-J "my run"', after=after)) == Request(4, None, "my run")


def test_the_flags_of_the_command_win_over_the_file(tmp_path):
    (tmp_path / "job").write_text("#SBATCH -N 2 -J a\n")
    script = read_script(["sbatch", "-N", "3", "job"], Surroundings({}, tmp_path))
    assert request_of(script) == Request(3, None, "a")


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--time=1h", "--time=1h is not a time"),
        ("--nodes=two", "--nodes=two is not a whole number"),
        ("--nodes = 2", "is no flag"),
        ("hetjob", "is no flag"),
        ("-d afterok:1", "cannot honour #SBATCH -d afterok:1"),
        ("--no-such", "cannot honour #SBATCH --no-such"),
    ],
)
def test_a_bad_line_is_refused_by_name(flag, said):
    with pytest.raises(ConfigError, match=said):
        request_of(script_with(flag))


@pytest.mark.parametrize(
    ("flags", "tasks", "gpus"),
    [
        ([], 1, 8),
        (["--ntasks-per-node=4", "--gres=gpu:a100:4"], 4, 4),
        (["-N 4", "--ntasks=32"], 8, 8),
        (["-N 4", "--ntasks=4", "--gpus-per-task=2"], 1, 2),
        (["-N 4", "--gpus=16", "--ntasks-per-gpu=1"], 4, 4),
    ],
)
def test_each_node_gets_what_one_was_to_get(flags, tasks, gpus):
    allocation = allocation_of(script_with(*flags), Shape(2, 8, None))
    assert (allocation.tasks, allocation.gpus) == (tasks, gpus)


def test_a_script_is_told_if_it_gets_none_of_its_gpus():
    allocation = allocation_of(script_with("--gres=gpu:8"), Shape(1, 0, None))
    assert allocation.notices == ["the script asks Slurm for 8 GPUs a node, and gets none"]


def test_the_variables_describe_the_gang_and_not_the_request():
    allocation = allocation_of(script_with("-N 4 --ntasks-per-node 8 -c 99"), Shape(2, 8, None))
    assert allocation.notices == ["the script asks Slurm for 4 nodes, and gets 2"]
    found = job_variables(allocation, 2, 1, 0, "job", 96)
    expected = {
        **{"NNODES": "2", "NTASKS": "16", "TASKS_PER_NODE": "8(x2)", "NODEID": "1"},
        **{"PROCID": "8", "CPUS_PER_TASK": "12", "GPUS_ON_NODE": "8"},
    }
    assert {name: found[f"SLURM_{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "tasks", "only_on"),
    [
        ("", 8, None),
        ("-l -K --cpu-bind=none --mpi pmix", 8, None),
        ("--ntasks-per-node 1", 1, None),
        ("-n 4", 1, None),
        ("-n32", 8, None),
        ("-N 2 -n 2", 1, None),  # as written for two nodes
        ("-N1 -n1", 1, ""),
        ("-n 1", 1, ""),
        ("--nodes=1 --ntasks=1 -w b", 1, "b"),
    ],
)
def test_steps_on_four_nodes_of_a_script_for_two(flags, tasks, only_on):
    step = plan_step([*flags.split(), "python", "-u"], Allocation(2, 8, 8), 4)
    assert (step.tasks, step.only_on, step.command) == (tasks, only_on, ["python", "-u"])


@pytest.mark.parametrize(
    ("flags", "said"),
    [("-N 3", "srun on 3 of the job's 4 nodes"), ("--pty", "srun --pty"), ("-r 1", "srun -r 1")],
)
def test_a_step_that_cannot_be_honoured_is_refused(flags, said):
    with pytest.raises(ConfigError, match=said):
        plan_step([*flags.split(), "python"], Allocation(4, 1, 8), 4)
