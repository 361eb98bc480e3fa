"""`batchgang_runtime.launch()`, alone and in a real local Metaflow flow."""

import json
import pickle
import signal
import sys

import pytest

import batchgang_runtime
from batchgang_runtime import ConfigError, JobFailedError, launch
from batchgang_runtime.model.batch import from_metaflow, read_identity
from support.framework_runs import example, library_variables
from support.gang import SCRIPTS, SLEEP, exit_codes, python, wait_until

CALLER = """
import json, batchgang_runtime
try:
    report = batchgang_runtime.launch(json.loads(sys.argv[1]), check="off", port=int(sys.argv[2]))
except batchgang_runtime.JobFailedError as error:
    report = error.report
except KeyboardInterrupt:
    sys.exit("interrupted")
print("the caller lives:", report.verdict.exit_code, report.nodes, report.verdict.summary)
"""
TASK = {"MF_PARALLEL_NUM_NODES": "2", "MF_PARALLEL_MAIN_IP": "127.0.0.1"}


def call(gang, command, env=None):
    return gang.start(python(CALLER, json.dumps(command), str(gang.port)), env)


def test_a_parallel_step_checks_the_network_and_runs_as_one_gang(gang):
    env = {**library_variables(gang), "USER": "tester", "BATCHGANG_PORT": str(gang.port)}
    flow = example("metaflow/flow.py", "--no-pylint", "run", "--script", SCRIPTS / "all_reduce.py")
    run = gang.start(flow, env)
    assert run.wait() == 0, run.output
    assert "check passed" in run.output
    assert "2 tasks report: all 2 ranks on 2 nodes exited 0\n" in run.output
    assert run.output.count("sum 3") == 2


def test_every_node_raises_for_a_failure_on_one(gang):
    command = python("sys.exit(7 * int(os.environ['RANK']))")
    (gang.folder / "queue.py").write_text("raise SystemExit('shadowed')")
    tasks = [{**TASK, "MF_PARALLEL_NODE_INDEX": index} for index in "01"]
    runs = [call(gang, command, {**each, "PYTHONSAFEPATH": "1"}) for each in tasks]
    assert exit_codes(runs) == [0, 0]
    for run in runs:
        assert "the caller lives: 7 2 rank 1 (node 1) exited with code 7" in run.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(gang, number):
    run = call(gang, SLEEP)
    run.wait_for("] up")
    run.signal(number)
    run.wait()
    wait_until(lambda: not gang.processes(), "the job's end")
    assert "STOPPED" in run.output
    assert run.output.endswith("interrupted\n") == (number == signal.SIGINT)


def test_it_takes_options_variables_and_a_folder_and_leaves_the_caller_as_it_was(gang):
    handler = signal.getsignal(signal.SIGTERM)
    command = python("open(os.environ['WORD'] + os.environ['RANK'], 'w'); sys.exit(3)")
    env = {**gang.environ, "WORD": "made"}
    with pytest.raises(JobFailedError, match="exited with code 3") as failed:
        launch(command, env=env, cwd=gang.folder, check="off", port=gang.port, per_node=False)
    assert pickle.loads(pickle.dumps(failed.value)).report == failed.value.report
    assert (gang.folder / "made0").exists()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.parametrize(
    ("argv", "keywords", "said"),
    [
        ("python train.py", {}, "the command is 'python train.py'"),
        ([], {}, "the command is"),
        (["python", 3], {}, "holds 3"),
        (["true"], {"nodes": 2}, "no option 'nodes'"),
        (["true"], {"procs": 0}, "procs is '0'"),
        (["true"], {"cwd": "/nonexistent"}, "/nonexistent"),
        (["true"], {"env": TASK}, "MF_PARALLEL_NODE_INDEX is not set"),
        (["true"], {"env": {**TASK, "MF_PARALLEL_NODE_INDEX": "2"}}, "INDEX is '2'"),
    ],
)
def test_bad_arguments_raise_at_once(argv, keywords, said):
    with pytest.raises(ConfigError, match=said):
        launch(argv, **keywords)


def test_batchs_own_variables_win_over_metaflows():
    task = {**TASK, "MF_PARALLEL_NODE_INDEX": "1"}
    identity = read_identity(from_metaflow(task))
    assert (identity.nodes, identity.node, identity.main_address) == (2, 1, "127.0.0.1")
    assert from_metaflow({**task, "AWS_BATCH_JOB_NUM_NODES": "2"}) == {}


def test_importing_the_package_imports_nothing_else(gang):
    code = "import sys; old = {*sys.modules}; import batchgang_runtime; print({*sys.modules} - old)"
    root = {"PYTHONPATH": batchgang_runtime.__path__[0] + "/.."}
    run = gang.start([sys.executable, "-S", "-c", code], root)
    assert (run.wait(), run.output) == (0, "{'batchgang_runtime'}\n")
