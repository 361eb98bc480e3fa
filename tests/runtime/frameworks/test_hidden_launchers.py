"""Launchers inside shell scripts. Imitations suffice: we act before a launcher's first line."""

import pytest

from support.framework_runs import imitate_launcher
from support.gang import NO_CHECK, exit_codes

FOREVER = {"LINGER": "600"}
SHUT_OUT = "export PYTHONPATH=.\n"


def run_script(gang, text, *options, env=None):
    for name in ("torchrun", "accelerate"):
        imitate_launcher(gang, name)
    (gang.folder / "run.sh").write_text(text)
    return gang.nodes(2, ["sh", "run.sh"], *NO_CHECK, *options, env=env)


@pytest.mark.parametrize("before", ["", SHUT_OUT])
def test_one_that_would_start_once_per_gpu_is_caught(gang, before):
    gang.pretend_gpus(4)
    runs = run_script(gang, f"{before}torchrun --nproc_per_node=4 t.py || true", env=FOREVER)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "starts torchrun 4 times on each node" in runs[0].verdict
    assert "Add --per-node" in runs[0].verdict
    assert ("warning: the command replaces PYTHONPATH" in runs[0].output) == bool(before)
    assert gang.blame == ("misconfigured", 78, [])


@pytest.mark.parametrize("before", ["", SHUT_OUT])
def test_under_per_node_one_that_contradicts_the_job_is_refused(gang, before):
    text = f"{before}torchrun --nnodes=2 --node_rank=0 t.py"
    runs = run_script(gang, text, "--per-node", env=FOREVER)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "--node_rank=0: this node's rank is 1" in runs[0].verdict
    assert "--node_rank=$NODE_RANK" in runs[0].verdict


def test_under_per_node_one_that_leaves_the_topology_open_is_given_it(gang):
    runs = run_script(gang, "accelerate launch -q t.py 'a b'", "--per-node", "--procs", "3")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "started launch --num_machines=2 --num_processes=6 --machine_rank=1" in runs[1].output
    assert "--multi_gpu -q t.py a b devices 3" in runs[1].output


def test_the_refusal_can_be_made_a_warning(gang):
    runs = run_script(gang, "torchrun --standalone t.py", "--per-node", "--no-framework-defaults")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "warning: the command starts torchrun with --standalone" in runs[0].output
    assert "started --standalone t.py" in runs[1].output


def test_a_contradiction_in_sight_is_refused_before_any_node_starts(gang):
    run = gang.local(2, ["torchrun", "--nnodes=8", "t.py"])
    assert run.wait() == 78
    assert "torchrun --nnodes=8 contradicts the job, which has 2 nodes" in run.verdict
    assert "starting" not in run.output


def test_an_evaluation_after_the_training_is_only_noted(gang):
    train = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    train += "; d.destroy_process_group()"
    runs = run_script(gang, f'python -c "{train}"\ntorchrun --standalone eval.py')
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "warning: torchrun is started after the training" in runs[0].output
    assert "started --standalone eval.py" in runs[1].output
