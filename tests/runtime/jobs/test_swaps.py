"""Real nodes that take each other's places."""

import re
import signal
import sys
import time

import pytest

from batchgang_runtime.system.scripts import CHECK_WORKER
from support.gang import NO_CHECK, NOTHING, SCRIPTS, exit_codes, python, script, wait_until

EXAMPLE = [str(SCRIPTS.parents[1] / "examples/resume/train.py"), "--steps=40", "--save-every=10"]
FIRST = "is_first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
WRITES_FOR_EVER = """
if os.environ['RANK'] == '1' and is_first:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print('writing')
    while True:
        with open('old', 'a') as file: file.write(f'{time.time()}\\n')
        time.sleep(0.02)
with open('new', 'w') as file: file.write(os.environ['STARTED_AT'])
time.sleep(600 if is_first else 1)
"""


def start(gang, network, count, command, *options):
    return [
        gang.node(
            host,
            count,
            command,
            *options,
            prefix=network.add_host(host),
            address=network.address(0),
        )
        for host in range(count)
    ]


def weights(runs):
    [found] = re.findall(r"weights \w+", "".join(run.output for run in runs))
    return found


@pytest.mark.timeout(600)
def test_ddp_loses_a_host_and_then_a_gpu_and_ends_with_the_same_weights(gang, network):
    gang.environ["OMP_NUM_THREADS"] = "1"
    whole = gang.local(4, [sys.executable, *EXAMPLE], *NO_CHECK)
    assert whole.wait() == 0, whole.output
    command = script("recovery_two_mishaps.py", *EXAMPLE)
    # Nodes that share two cores with other tests can seem slow.
    runs = start(gang, network, 6, command, "--spares=2", "--node-timeout=10", "--check=warn")
    wait_until(
        lambda: any("ready to be lost" in run.output for run in runs), lambda: runs[0].output
    )
    [lost] = [host for host, run in enumerate(runs) if "ready to be lost" in run.output]
    network.unplug(lost)
    assert runs[0].wait() == 0, runs[0].output
    assert exit_codes(runs)[lost] == 75
    assert weights(runs) == weights([whole])
    first, second = gang.report["recoveries"]
    assert (first["kind"], first["cause"], first["left"]) == ("swap", "node_lost", [lost])
    assert (second["kind"], second["cause"]) == ("swap", "gpu_fault")
    assert gang.report["gang"][0::2] == [*second["came"], *first["came"]]
    assert "resumed after step 20" in runs[second["came"][0]].output


@pytest.mark.parametrize("blow", ["partition", "freeze"])
def test_the_old_ranks_are_dead_before_the_new_ones_start(gang, network, blow):
    command = ["sh", "-c", 'STARTED_AT=$(date +%s.%N) exec "$@"', "sh"]
    command += python(FIRST + WRITES_FOR_EVER)
    runs = start(gang, network, 3, command, *NO_CHECK, "--spares=1", "--node-timeout=5")
    runs[1].wait_for("writing")
    network.unplug(1) if blow == "partition" else runs[1].signal(signal.SIGSTOP)
    assert runs[0].wait() == 0, runs[0].output
    last_write = float((gang.folder / "old").read_text().split()[-1])
    assert time.time() - 60 < last_write < float((gang.folder / "new").read_text())
    runs[1].signal(signal.SIGCONT)
    assert exit_codes(runs) == [0, 75, 0]


def test_a_launch_line_follows_a_gang_that_shrinks(gang):
    (gang.folder / "train.py").write_text(
        "import os, pathlib, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "size, nodes = dist.get_world_size(), os.environ['PL_TRAINER_NUM_NODES']\n"
        "os.write(1, f'rank {dist.get_rank()} of {size} on {nodes}\\n'.encode())\n"
        "time.sleep(600 if size == 3 else 0)\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    command = ["torchrun", "--nnodes=3", "--nproc-per-node=1", "train.py"]
    run = gang.local(3, command, *NO_CHECK, "--min-nodes=2")
    run.wait_for(" of 3 on 3", 3)
    [pid] = re.findall(r"node 1 is (\d+)", run.output)
    [node] = [each for each in gang.processes() if each.pid == int(pid)]
    node.kill()
    assert run.wait() == 0, run.output
    assert sorted(re.findall(r"rank (\d) of 2 on 2", run.output)) == ["0", "1"]
    assert "GLOBAL BATCH is 67%" in run.verdict and gang.report["gang"] == [0, 2]


@pytest.mark.parametrize(("setup", "imports"), [((), 1), (("--setup", "true"), 2)])
def test_a_restarts_check_imports_torch_again_only_after_a_setup(gang, setup, imports):
    counting = gang.sabotage_check("open('imports', 'a').write('.')")
    command = python(FIRST + "sys.exit(7 * is_first)")
    run = gang.single(command, "--restarts=1", *setup, env=counting)
    assert run.wait() == 0, run.output
    assert run.output.count("check passed") == 2 and "left running" not in run.output
    assert (gang.folder / "imports").read_text() == "." * imports


def test_a_check_process_that_was_killed_meanwhile_is_started_again(gang):
    waits = "print('up')\nwhile is_first and not os.path.exists('go'): time.sleep(0.02)\n"
    run = gang.single(python(FIRST + waits + "sys.exit(7 * is_first)"), "--restarts=1")
    run.wait_for("up")
    [warm] = [each for each in gang.processes() if CHECK_WORKER in each.info["cmdline"]]
    warm.kill()
    wait_until(lambda: not warm.is_running(), "its end")
    (gang.folder / "go").touch()
    assert run.wait() == 0 and run.output.count("check passed") == 2, run.output


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--spares=2"], "--spares 2 leaves none of 2 nodes to train"),
        (["--spares=1", "--min-nodes=2"], "--min-nodes is 2, but the job trains on 1 node"),
    ],
)
def test_sizes_that_cannot_be_are_refused(gang, options, said):
    run = gang.node(0, 2, NOTHING, *options)
    assert run.wait() == 78 and said in run.verdict
