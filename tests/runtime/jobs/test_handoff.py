import os
import sys

import pytest

from support.gang import (
    BIN,
    NO_CHECK,
    NOTHING,
    PRINT_ENVIRONMENT,
    SCRIPTS,
    exit_codes,
    python,
    script,
)


def test_ranks_follow_batch_variables_when_main_is_not_node_0(gang):
    runs = gang.nodes(3, PRINT_ENVIRONMENT, "--procs", "2", *NO_CHECK, main=1)
    assert exit_codes(runs) == [0, 0, 0]
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK")
    assert [[" ".join(e[name] for name in names) for e in run.environments] for run in runs] == [
        ["2 0 1 1", "3 1 1 1"],
        ["0 0 0 0", "1 1 0 0"],
        ["4 0 2 2", "5 1 2 2"],
    ]
    everyone = [each for run in runs for each in run.environments]
    names = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR", "OMP_NUM_THREADS")
    assert {tuple(e[name] for name in names) for e in everyone} == {
        ("6", "2", "3", "127.0.0.1", "1")
    }
    assert {e["NCCL_DEBUG"] for e in everyone} == {"WARN"}
    assert len({(e["MASTER_PORT"], e["TORCHELASTIC_RUN_ID"]) for e in everyone}) == 1
    assert len({e["TORCHELASTIC_ERROR_FILE"] for e in everyone}) == 6


def test_ranks_get_every_variable_that_real_torchrun_sets(gang):
    dump = ["sh", "-c", "env | sed 's/^/var /'"]
    flags = ["--nproc-per-node=2", f"--master-port={gang.port}", "--no-python"]
    theirs = gang.start([BIN / "torchrun", *flags, *dump])
    ours = gang.single(PRINT_ENVIRONMENT, "--procs", "2", *NO_CHECK)
    assert exit_codes([theirs, ours]) == [0, 0]
    lines = [line[4:] for line in theirs.output.splitlines() if line.startswith("var ")]
    names = {line.partition("=")[0] for line in lines if "=" in line}
    assert "TORCHELASTIC_RUN_ID" in names
    # Not torchrun's doing: the shell's, and a side effect of importing torch.
    unrelated = {"PWD", "SHLVL", "_", "TORCHINDUCTOR_CACHE_DIR"}
    assert names - unrelated - set(ours.environments[0]) == set()


def test_real_collectives_work_with_late_nodes_in_any_order(gang):
    def start(index):
        return gang.node(index, 3, script("all_reduce.py"), main=2)

    early = start(1)
    early.wait_for("waiting for the main node (node 2)")
    main = start(2)
    main.wait_for("waiting for node 0 (2 of 3 joined")
    runs = [start(0), early, main]
    assert exit_codes(runs) == [0, 0, 0]
    for run, rank in zip(runs, (1, 2, 0), strict=True):
        assert f"[rank {rank}] sum 6" in run.output
    assert gang.blame == ("succeeded", 0, [])


def test_without_batch_variables_it_is_a_single_node_and_says_so(gang):
    run = gang.single(PRINT_ENVIRONMENT, *NO_CHECK, env={"AWS_BATCH_JOB_ID": "ordinary"})
    assert run.wait() == 0
    assert "running as a single node" in run.output
    assert [(e["RANK"], e["WORLD_SIZE"]) for e in run.environments] == [("0", "1")]


def test_inherited_rank_variables_are_overwritten_with_a_notice(gang):
    stale = {"RANK": "7", "WORLD_SIZE": "99", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}
    run = gang.single(PRINT_ENVIRONMENT, *NO_CHECK, env={**stale, "OMP_NUM_THREADS": "3"})
    assert run.wait() == 0
    [seen] = run.environments
    assert all(seen[name] != value for name, value in stale.items())
    assert seen["OMP_NUM_THREADS"] == "3"
    assert "overwriting inherited RANK=7, WORLD_SIZE=99, MASTER_ADDR=localhost" in run.output


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize("through_local", [False, True])
def test_arguments_arrive_byte_for_byte(gang, through_local, locale):
    words = [b"", b"--", b"--procs", b"-h", b"a b\n", b"$HOME `id` *", b"'\"\\", b"\xff\xfe"]
    words += ["é😀".encode(), b"Ref::x", b"x" * 50_000]
    code = "open('argv', 'wb').write(b'\\0'.join(map(os.fsencode, sys.argv[1:])))"
    command, env = python(code, *map(os.fsdecode, words)), {"LC_ALL": locale}
    if through_local:
        run = gang.local(1, command, *NO_CHECK, env=env)
    else:
        run = gang.single(command, *NO_CHECK, env=env)
    assert run.wait() == 0
    assert (gang.folder / "argv").read_bytes().split(b"\0") == words


def test_there_is_one_process_per_visible_gpu(gang):
    gang.pretend_gpus(4)
    run = gang.single(PRINT_ENVIRONMENT, *NO_CHECK, env={"CUDA_VISIBLE_DEVICES": "3,1,0"})
    assert run.wait() == 0
    assert [e["LOCAL_RANK"] for e in run.environments] == ["0", "1", "2"]


def test_per_node_runs_once_a_node_and_a_bare_torchrun_forms_one_gang(gang):
    command = [BIN / "torchrun", SCRIPTS / "all_reduce.py"]
    runs = gang.nodes(2, command, "--per-node", "--procs", "2", *NO_CHECK)
    assert exit_codes(runs) == [0, 0]
    assert [run.output.count("sum 10") for run in runs] == [2, 2]


def test_outputs_are_kept_and_empty_folders_are_not(gang):
    write = python("open(os.environ['BATCHGANG_OUTPUT_DIR'] + '/model', 'w')")
    assert gang.single(NOTHING, *NO_CHECK).wait() == 0
    assert not (gang.folder / "batchgang-runs").exists()
    run = gang.single(write, *NO_CHECK, env={"AWS_BATCH_JOB_ID": "../j"})
    assert run.wait() == 0
    [model] = gang.folder.glob("batchgang-runs/*/output/model")
    assert f"the job wrote to {model.parent.resolve()}" in run.output
    assert gang.single(write, *NO_CHECK, env={"BATCHGANG_OUTPUT_DIR": "mine/new"}).wait() == 0
    assert (gang.folder / "mine/new/model").exists()


@pytest.mark.parametrize(
    ("options", "env", "named"),
    [
        ([], {"AWS_BATCH_JOB_NUM_NODES": "2"}, "AWS_BATCH_JOB_NODE_INDEX"),
        ([], {"BATCHGANG_GRACE": "soon"}, "BATCHGANG_GRACE is 'soon'"),
        ([], {"BATCHGANG_OUTPUT_DIR": "/dev/null/x"}, "BATCHGANG_OUTPUT_DIR"),
        (["--check", "maybe"], {}, "strict, warn or off"),
    ],
)
def test_bad_input_exits_78_with_its_name_and_a_report(gang, options, env, named):
    run = gang.single(python("print('ran')"), *options, env=env)
    assert run.wait() == 78
    assert named in run.verdict
    assert "Traceback" not in run.output
    assert "] ran" not in run.output
    assert gang.blame == ("misconfigured", 78, [])


@pytest.mark.parametrize("report", ["/dev/null/report.json", ".", "/dev/null"])
def test_a_report_that_cannot_be_written_is_refused_before_the_job(gang, report):
    run = gang.single(python("print('ran')"), "--report", report)
    assert run.wait() == 78
    assert "--report" in run.verdict


def test_the_runtime_needs_only_the_standard_library(gang):
    root = SCRIPTS.parents[1] / "runtime"
    argv = [sys.executable, "-S", "-m", "batchgang_runtime", *NO_CHECK, "echo", "hello"]
    run = gang.start(argv, {"PYTHONPATH": str(root)})  # -S hides site-packages
    assert run.wait() == 0
    assert "[rank 0] hello" in run.output


@pytest.mark.parametrize("before", ["gc.enable()", "gc.disable()"])
def test_garbage_collection_is_as_it_was_after_torch_is_imported_or_fails_to_be(gang, before):
    (gang.folder / "torch.py").write_text("import gc; print('during', gc.isenabled()); 1 / 0")
    code = f"import gc; {before}\ntry: import torch\nfinally: print('after', gc.isenabled())"
    run = gang.single(python(code), *NO_CHECK)
    assert run.wait() == 1
    assert "during False" in run.output
    assert f"after {before == 'gc.enable()'}" in run.output
