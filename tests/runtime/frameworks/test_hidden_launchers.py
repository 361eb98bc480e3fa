"""Launchers inside shell scripts. Imitations suffice: we act before a launcher's first line."""

import re
import shlex
import signal
import sys

import pytest

from support.framework_runs import imitate_launcher
from support.gang import NO_CHECK, exit_codes

FOREVER = {"LINGER": "600"}
UNREADABLE = "$(echo torchrun)"
UNTIL_STARTED = "until [ -s $$ ]; do sleep 0.1; done"  # for a program whose output goes there
SHUT_OUT = "export PYTHONPATH=.\n"


def run_script(gang, text, *options, env=None):
    for name in ("torchrun", "accelerate", "deepspeed"):
        imitate_launcher(gang, name)
    (gang.folder / "run.sh").write_text(text)
    return gang.nodes(2, ["sh", "run.sh"], *NO_CHECK, *options, env=env)


@pytest.mark.parametrize("before", ["", SHUT_OUT])
def test_one_that_no_reading_shows_is_caught_with_advice_that_works(gang, before):
    gang.pretend_gpus(4)
    text = f"{before}{UNREADABLE} --standalone --nproc_per_node=4 t.py || true"
    runs = run_script(gang, text, env=FOREVER)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "starts torchrun 4 times on each node" in runs[0].verdict
    assert "Add --starts-launcher" in runs[0].verdict
    assert ("warning: the command replaces PYTHONPATH" in runs[0].output) == bool(before)
    assert gang.blame == ("misconfigured", 78, [])

    runs = run_script(gang, text, "--starts-launcher")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert runs[1].output.count("] started --nnodes=2") == 1


@pytest.mark.parametrize("options", [(), ("--per-node",)])
@pytest.mark.parametrize(
    ("line", "given"),
    [
        ("torchrun --nnodes=2 --node_rank=0 t.py", "--node_rank=1"),
        ("accelerate launch -q t.py 'a b'", "--machine_rank=1"),
        ("deepspeed t.py", "--node_rank=1"),
    ],
)
def test_it_is_given_the_true_topology(gang, options, line, given):
    runs = run_script(gang, line, *options)
    assert exit_codes(runs) == [0, 0], runs[0].output
    [started] = (each for each in runs[1].output.splitlines() if "] started" in each)
    assert given in started.replace("node-rank", "node_rank") and "t.py" in started


def test_under_per_node_one_that_leaves_the_topology_open_is_given_it(gang):
    runs = run_script(gang, "accelerate launch -q t.py 'a b'", "--per-node", "--procs", "3")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "started launch --num_machines=2 --num_processes=6 --machine_rank=1" in runs[1].output
    assert "--multi_gpu -q t.py a b devices 3" in runs[1].output


def test_one_that_is_out_of_reach_and_contradicts_the_job_is_refused(gang):
    text = f"{SHUT_OUT}bin/torchrun --nnodes=2 --node_rank=0 t.py"
    runs = run_script(gang, text, env=FOREVER)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "--node_rank=0: this node's rank is 1" in runs[0].verdict
    assert "PYTHONPATH=$PYTHONPATH:" in runs[0].verdict


def test_a_computed_contradiction_is_refused_whatever_the_script_does_next(gang):
    runs = run_script(gang, "torchrun --nnodes=$((4 + 4)) t.py || true")
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "torchrun --nnodes=8 contradicts the job" in runs[0].verdict


def test_the_refusal_can_be_made_a_warning(gang):
    runs = run_script(gang, "torchrun --standalone t.py", "--per-node", "--no-framework-defaults")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "warning: the command starts torchrun with --standalone" in runs[0].output
    assert "started --standalone t.py" in runs[1].output


@pytest.mark.parametrize("shell", [[], ["bash", "-c"]])
def test_a_contradiction_in_sight_is_refused_before_any_node_starts(gang, shell):
    line = "torchrun --nnodes=8 t.py"
    run = gang.local(2, [*shell, line] if shell else line.split())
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


def test_a_launch_that_one_node_skips_ends_the_job(gang):
    runs = run_script(gang, 'if [ "$NODE_RANK" = 0 ]; then torchrun t.py; fi', env=FOREVER)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "node 0 launches t.py, but the command of node 1 has ended" in runs[0].verdict


@pytest.mark.parametrize(
    "text",
    [
        "for each in a b; do torchrun $each.py & done; wait",
        # Each node begins with another launch, as it may by chance in the first.
        "for n in 0 1; do sh -c 'sleep $(($0 != $NODE_RANK)); torchrun $0.py' $n & done; wait",
    ],
)
def test_launches_side_by_side_are_refused(gang, text):
    runs = run_script(gang, text, env=FOREVER)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "two launches side by side" in runs[0].verdict


def test_a_failure_that_the_script_recovers_from_is_only_noted(gang):
    runs = run_script(gang, "LINGER=no torchrun a.py || torchrun b.py")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "WARNING: a.py failed with code 1, and the script went on" in runs[0].verdict


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('LINGER=no torchrun t.py; echo "it gave $?"', 1),
        ("LINGER=no torchrun t.py || true", 1),
        (f"LINGER=600 torchrun t.py >$$ & {UNTIL_STARTED}; kill -9 $!; wait", 137),
        ("torchrun a.py; venv/bin/torchrun b.py", 127),
        ("srun true & wait; venv/bin/torchrun b.py", 127),
        ("srun torchrun a.py; venv/bin/torchrun b.py", 127),
        ("srun pythn t.py", 127),
        ("srun sh -c 'exit 143' & wait $! || exit", 143),
        ("srun -N1 -n1 python -c 'exit(3)'; srun torchrun t.py", 3),
        ("srun torchrun t.py; srun cp no where", 1),
        ("srun torchrun t.py; srun sh -c 'kill $$'", 143),
        (f"LINGER=600 torchrun t.py >$$ & {UNTIL_STARTED}; srun true; kill -9 $!; wait", 137),
    ],
)
def test_a_last_line_hides_no_failure(gang, text, code):
    runs = run_script(gang, f"{text}\necho done")
    exit_codes(runs)
    assert gang.blame[:2] == ("failed", code), runs[0].output


@pytest.mark.parametrize("text", ["set -e; trap 'touch saved' EXIT; {}", "set +e; {}; touch saved"])
def test_a_script_that_expects_a_failure_gets_to_save(gang, text):
    runs = run_script(gang, text.format("LINGER=no torchrun t.py"))
    exit_codes(runs)
    assert gang.blame[:2] == ("failed", 1) and (gang.folder / "saved").exists()


@pytest.mark.parametrize("ending", ["kill $!; wait", "kill $(cat $$); wait", "true"])
def test_a_monitor_under_srun_can_be_killed_or_left_and_is_no_launch(gang, ending):
    monitor = "srun --overlap sh -c 'echo $$; exec sleep 600' >$$ &"
    runs = run_script(gang, f"{monitor} {UNTIL_STARTED}; srun torchrun t.py; {ending}")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert not re.search("failed|not seen to run|script_tools", runs[0].output), runs[0].output


def test_a_monitor_that_is_killed_may_exit_with_any_code(gang):
    monitor = "srun sh -c 'trap \"exit 1\" TERM; echo up; while sleep 0.1; do :; done' >$$ &"
    runs = run_script(gang, f"srun torchrun t.py; {monitor} {UNTIL_STARTED}; kill $!; wait")
    assert exit_codes(runs) == [0, 0], runs[0].output


@pytest.mark.parametrize(
    "text",
    [
        f"torchrun t.py >$$ & {UNTIL_STARTED}",
        "LINGER=0 torchrun a.py; (while kill -0 $$; do sleep 0.01; done; torchrun t.py) & cd .",
    ],
)
def test_a_launch_that_is_left_in_the_background_is_named_as_that(gang, text):
    runs = run_script(gang, text, env=FOREVER)
    assert exit_codes(runs)[0] == 1, runs[0].output
    assert "exited 0, but left its trainer in the background" in runs[0].verdict


SAVES = """
import os, signal, time
heard = []
signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
print("ready", flush=True)
while not heard: time.sleep(0.01)
time.sleep(0.5)
os.write(1, f"saved after {len(heard)}\\n".encode())
"""


@pytest.mark.parametrize(
    ("line", "ranks"),
    [("srun python {}", 1), ("trl sft", 1), ("srun -n2 sh -c 'python {}; echo done'", 2)],
)
def test_a_rank_behind_a_process_of_ours_gets_one_sigterm(gang, line, ranks):
    trainer = gang.folder / "trl/scripts/sft.py"
    trainer.parent.mkdir(parents=True)
    trainer.write_text(SAVES)
    gang.program("trl", f"exec {sys.executable} {trainer}")
    run = gang.single(shlex.split(line.format(trainer)), *NO_CHECK)
    run.wait_for("] ready", ranks)
    run.signal(signal.SIGTERM)
    assert run.wait() == 143 and run.output.count("] saved after 1") == ranks, run.output


def test_sbatch_names_a_script_that_is_missing(gang):
    run = gang.local(1, ["sbatch", "missing.sbatch"], *NO_CHECK)
    assert run.wait() == 127 and "the script that it names is missing" in run.verdict


def test_a_launch_that_is_never_reached_is_noted(gang):
    runs = run_script(gang, "if false; then torchrun t.py; fi")
    assert exit_codes(runs) == [0, 0] and "a launch that was not seen to run" in runs[0].verdict


def test_nodes_that_launch_different_things_are_stopped(gang):
    text = '[ "$NODE_RANK" = 1 ] || torchrun prepare.py\ntorchrun t.py'
    runs = run_script(gang, text, env=FOREVER)
    assert exit_codes(runs) == [78, 78] and "must make the same launches" in runs[0].verdict


def test_a_launcher_that_srun_would_start_twice_behind_a_wrapper_is_refused(gang):
    gang.program("wrap", 'exec "$@"')
    runs = run_script(gang, "srun --ntasks-per-node=2 wrap torchrun t.py")
    assert exit_codes(runs) == [78, 78] and "srun --ntasks-per-node=1" in runs[0].verdict


def test_a_one_machine_sbatch_file_for_a_login_shell_takes_all_nodes(gang):
    imitate_launcher(gang, "torchrun")
    (gang.folder / "job").write_text("#!/bin/bash -l\n#SBATCH -n 1\nsrun -n1 torchrun t.py")
    run = gang.local(2, ["sbatch", "job"], *NO_CHECK)
    assert run.wait() == 0 and run.output.count("] started --nnodes=2") == 2, run.output


def test_an_sbatch_file_with_no_srun_and_no_launcher_is_each_rank(gang):
    text = "#SBATCH --nodes=1\nmodule purge\necho is $RANK$SLURM_PROCID$SLURM_NTASKS"
    runs = run_script(gang, text, "--procs", "2")
    assert exit_codes(runs) == [0, 0] and "] is 334" in runs[1].output, runs[1].output


def test_variables_may_stand_before_a_launch_line(gang):
    imitate_launcher(gang, "torchrun")
    run = gang.local(2, ["LINGER=0", "torchrun", "--standalone", "t.py"], *NO_CHECK, env=FOREVER)
    assert run.wait() == 0 and run.output.count("] started --nnodes=2") == 2, run.output


def test_sruns_tasks_print_whole_lines_and_a_daemon_does_not_hold_srun_up(gang):
    task = "printf begun; sleep 0.5; echo ' and ended'; sleep 600 & printf last >&2"
    run = gang.local(1, ["srun", "--ntasks-per-node=2", "sh", "-c", task], *NO_CHECK)
    assert run.wait() == 0, run.output
    assert run.output.count("] begun and ended\n") == 2 and "] lastlast\n" in run.output


def test_only_a_job_for_slurm_gets_its_variables(gang):
    show = "echo task $SLURM_PROCID$SLURM_LOCALID$SLURM_NODEID$SLURM_NTASKS of $SLURM_JOB_ID"
    run = gang.local(2, ["srun", "--ntasks-per-node=2", "sh", "-c", show], *NO_CHECK)
    assert run.wait() == 0, run.output
    tasks, jobs = zip(*sorted(re.findall(r"task (\d+) of (\d+)", run.output)), strict=True)
    assert tasks == ("0004", "1104", "2014", "3114") and len(set(jobs)) == 1

    runs = run_script(gang, "torchrun t.py; env")
    assert exit_codes(runs) == [0, 0] and "MASTER_ADDR=" in runs[1].output
    assert "SLURM" not in runs[1].output
