"""Launch lines that were written for one machine, with the real launchers on two nodes."""

import sys

from support.framework_runs import EXAMPLES, assert_one_gang, run_observed
from support.gang import NO_CHECK

ACCELERATE_CONFIG = """\
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
gpu_ids: '0'
machine_rank: 0
mixed_precision: 'no'
num_machines: 2
num_processes: 1
rdzv_backend: c10d
"""
OLD_SCRIPT = """
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("word")
line = f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']} {parser.parse_args()}\\n"
os.write(1, line.encode())  # in one piece, as a launcher's workers share a stream
"""


def test_accelerate_launch_with_a_per_node_count_in_its_config(gang):
    (gang.folder / "one.yaml").write_text(ACCELERATE_CONFIG)
    script = EXAMPLES / "accelerate/train.py"
    run = run_observed(gang, ["accelerate", "launch", "--config_file", "one.yaml", script])
    assert_one_gang(gang)
    assert "num_processes=1 in one.yaml: it counts the whole job, which has 2" in run.output


def test_deepspeed(gang):
    script = EXAMPLES / "deepspeed/train.py"
    run_observed(gang, ["deepspeed", "--include", "localhost:0", "--master_port=1", script])
    assert_one_gang(gang)


def test_the_old_launcher_passes_the_spelling_that_is_asked_for(gang):
    (gang.folder / "old.py").write_text(OLD_SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.launch", "--nproc", "2", "old.py", "x"]
    run = gang.local(2, command, *NO_CHECK, "--local-rank-arg", "underscore")
    assert run.wait() == 0, run.output
    for rank in range(4):
        assert f"rank {rank} of 4 Namespace(local_rank={rank % 2}, word='x')" in run.output
