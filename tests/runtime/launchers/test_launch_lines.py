"""The rules for launch lines, and what the launchers' own parsers make of the result."""

import re
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang.local.plan import local_options
from batchgang_runtime.launchers import accelerate, deepspeed, torchrun
from batchgang_runtime.launchers.command_words import with_local_rank
from batchgang_runtime.launchers.hidden import refuse_unless_true
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import JobOptions

FILES = {
    "one.yaml": "distributed_type: MULTI_GPU\nnum_machines: 1\nnum_processes: 4  # GPUs\n",
    "eight.json": '{"distributed_type": "MULTI_GPU", "num_machines": 8, "num_processes": 32}',
    "fsdp.yaml": "distributed_type: FSDP\nfsdp_config:\n  num_machines: 9\nnum_processes: 8\n",
    "zero.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config:\n"
    "  deepspeed_multinode_launcher: pdsh\n  zero_stage: 2\nmain_process_ip: null\n",
    "cpu.yaml": "distributed_type: MULTI_CPU\nuse_cpu: true\n",
    "cloud.yaml": "compute_environment: AMAZON_SAGEMAKER\n",
    "hosts": "# three\na slots=4\nb slots=4\nc slots=4\n",
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def read(line, **environ):
        return recognise(shlex.split(line), Surroundings({"HOME": str(tmp_path), **environ}))

    return read


@pytest.fixture
def child(tmp_path):
    """The second of two nodes with four GPUs each."""
    return Topology(2, 1, 4, 4, "10.0.0.5", 20001, str(tmp_path), per_node=True)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("torchrun t.py", "torchrun"),
        ("/opt/venv/bin/torchrun -m pkg.train", "torchrun"),
        ("python3.11 -u -W ignore -m torch.distributed.run t.py", "torchrun"),
        ("python -um torch.distributed.launch t.py", "torch.distributed.launch"),
        ("/usr/bin/python3 /usr/bin/torchrun t.py", "torchrun"),
        ("env A=1 B=2 uv run accelerate launch t.py", "accelerate launch"),
        ("python -m accelerate.commands.launch t.py", "accelerate launch"),
        ("deepspeed t.py", "deepspeed"),
        ("python t.py torchrun x", None),
        ("python t.py -m torch.distributed.run x", None),
        ("python -c torchrun x", None),
        ("uv run --with deepspeed t.py", None),
        ("accelerate env", None),
        ("torchrun --help", None),
        ("torchrun --nnodes", None),
        ("python -m", None),
        ("env", None),
        ("", None),
    ],
)
def test_a_launcher_is_recognised_only_where_it_runs(read, line, name):
    launch = read(line)
    assert (launch and launch.launcher.name) == name


@pytest.mark.parametrize(
    ("line", "gpus", "procs", "said"),
    [
        ("torchrun t.py --nnodes 8", 4, None, None),
        ("torchrun --nnodes=1:4 --nproc-per-node 4 t.py", 4, 4, None),
        ("torchrun --standalone --nproc_per_node=4 t.py", 4, 4, "--standalone: the job has 2"),
        ("torchrun --nnode=1 --nproc 3 t.py", 0, 3, "--nnode=1: the job has 2 nodes"),
        ("torchrun --nnodes 2 --node_rank 0 t.py", 4, None, "each node gets its own rank"),
        ("torchrun --master_addr localhost t.py", 4, None, "the main node's address"),
        ("torchrun --rdzv-backend c10d t.py", 4, None, "static is used"),
        ("torchrun --nproc_per_node=8 t.py", 4, 4, "each node runs 4 processes"),
        ("torchrun --nproc_per_node=gpu t.py", 4, None, "each GPU gets a process"),
        ("torchrun --nproc_per_node=1 t.py", 4, 1, "leaves 3 of each node's 4 GPUs idle"),
        ("torchrun --max-restarts 3 t.py", 4, None, "use --restarts"),
        ("accelerate launch --num_machines 2 --num_processes 8 t.py", 4, 4, None),
        ("accelerate launch --num_machines 2 --num_processes 4 t.py", 4, 4, "which has 8"),
        ("accelerate launch --num-machines 2 --num-processes 4 t.py", 0, 2, None),
        ("accelerate launch --num_processes 2 t.py", 0, 2, "which has 4"),
        ("accelerate launch --config_file one.yaml t.py", 4, 4, "num_processes=4 in one.yaml"),
        ("accelerate launch --config_file fsdp.yaml t.py", 4, 4, None),
        ("accelerate launch --config_file eight.json --num_machines 2 t.py", 16, 16, None),
        ("accelerate launch --config_file absent.yaml t.py", 4, None, None),
        ("deepspeed --num_gpus=2 --num_nodes -1 t.py", 2, 2, None),
        ("deepspeed -i localhost:4,5 t.py", 2, 2, "the job has 2 nodes"),
        ("deepspeed -H hosts --num_nodes 2 t.py", 4, 4, "the job's own nodes"),
    ],
)
def test_a_plain_intent_is_followed_with_a_notice(read, line, gpus, procs, said):
    fit = read(line).fit(Shape(2, gpus, None))
    notices = "\n".join(fit.corrections + fit.warnings)
    assert fit.procs == procs
    assert said in notices if said else not notices


@pytest.mark.parametrize(
    ("line", "procs", "said"),
    [
        ("torchrun --nnodes 8 --node_rank 0 t.py", None, "--nnodes 8 contradicts.*--nodes 8"),
        ("torchrun --nnodes 3:4 t.py", None, "which has 2 nodes"),
        ("torchrun '--nnodes=$N' t.py", None, "not a whole number"),
        ("torchrun --nproc_per_node=5 t.py", None, "5 processes on each node's 4 GPUs"),
        ("torchrun --nproc_per_node=0 t.py", None, "1 to 1024"),
        ("torchrun --nproc_per_node=3 t.py", 2, "contradicts --procs 2"),
        ("accelerate launch --num_machines 2 --num_processes 7 t.py", None, "cannot be shared"),
        ("accelerate launch --config_file eight.json t.py", None, "num_machines=8 in eight.json"),
        ("accelerate launch --config_file cloud.yaml t.py", None, "SAGEMAKER"),
        ("accelerate launch --tpu t.py", None, "--tpu"),
        ("deepspeed --hostfile hosts t.py", None, r"\(3 hosts\) contradicts"),
        ("deepspeed --exclude a:0 t.py", None, "names hosts"),
        ("deepspeed --autotuning run t.py", None, "ssh"),
    ],
)
def test_any_other_contradiction_is_refused(read, line, procs, said):
    with pytest.raises(ConfigError, match="^" + line.split()[0]) as refused:
        read(line).fit(Shape(2, 4, procs))
    assert re.search(said, f"{refused.value} {refused.value.advice}")


def test_accelerates_default_config_counts_too(read, tmp_path):
    file = tmp_path / ".cache/huggingface/accelerate/default_config.yaml"
    file.parent.mkdir(parents=True)
    file.write_text("num_machines: 3\n")
    with pytest.raises(ConfigError, match=r"default_config\.yaml"):
        read("accelerate launch t.py").fit(Shape(2, 4, None))


@given(
    flag=st.sampled_from(
        [
            "torchrun --nnodes={} --nproc_per_node={}",
            "deepspeed --num_nodes={} --num_gpus={}",
            "accelerate launch --num_machines={} --num_processes={}",
        ]
    ),
    one_machine=st.booleans(),
    asked=st.integers(1, 16),
    shape=st.builds(Shape, st.integers(1, 4), st.integers(0, 4), st.none() | st.integers(1, 4)),
)
def test_a_node_never_refuses_what_submit_accepted(flag, one_machine, asked, shape):
    words = flag.format(1 if one_machine else shape.nodes, asked).split()
    launch = recognise([*words, "t.py"], Surroundings({"HOME": "/nonexistent"}))
    try:
        procs = launch.fit(shape).procs
    except ConfigError:
        return
    assert shape.procs in (None, procs)
    assert launch.fit(replace(shape, procs=procs)).procs == procs


def test_torchrun_reads_the_true_topology_and_keeps_the_rest(read, child):
    from torch.distributed.run import get_args_parser, get_rdzv_endpoint

    line = (
        "torchrun --standalone -t3 --nnode 1 --rdzv_endpoint=h:1 --role r -m pkg --nnodes 9 -- ''"
    )
    fitted = read(line).prepare(child)
    got = get_args_parser().parse_args(fitted.argv[1:])
    assert (got.nnodes, got.nproc_per_node, got.node_rank, got.standalone) == ("2", "4", 1, False)
    assert (got.rdzv_backend, get_rdzv_endpoint(got)) == ("static", "10.0.0.5:20001")
    assert (got.tee, got.role, got.module, got.training_script) == ("3", "r", True, "pkg")
    assert fitted.argv[-4:] == ["--nnodes", "9", "--", ""]
    assert fitted.variables["PL_TRAINER_DEVICES"] == "4"


@pytest.mark.parametrize(
    ("flags", "engine", "on_cpu"),
    [
        ("", "multi_gpu", False),
        ("--cpu --num_processes 4", "multi_gpu", True),
        ("--config_file cpu.yaml", "multi_gpu", True),
        ("--config_file one.yaml --gpu_ids 0,1", "multi_gpu", False),
        ("--config_file fsdp.yaml", "use_fsdp", False),
        ("--config_file zero.yaml", "use_deepspeed", False),
        ("--use-deepspeed --zero_stage 2", "use_deepspeed", False),
    ],
)
def test_accelerate_reads_the_true_topology_and_keeps_its_engine(
    read, child, monkeypatch, flags, engine, on_cpu
):
    from accelerate.commands import launch

    monkeypatch.setattr(launch, "default_config_file", "absent")
    fitted = read(f"accelerate launch {flags} t.py").prepare(child)
    typed = launch.launch_command_parser().parse_args(fitted.argv[2:])
    got = launch._validate_launch_command(typed)[0]
    assert (got.num_machines, got.num_processes, got.machine_rank) == (2, 8, 1)
    assert (got.main_process_ip, got.main_process_port) == ("10.0.0.5", 20001)
    engines = ("cpu", "multi_gpu", "use_fsdp", "use_deepspeed")
    assert [each for each in engines if getattr(got, each)] == [engine]
    assert (got.gpu_ids, got.deepspeed_multinode_launcher) == ("all", "standard")
    assert ("ACCELERATE_USE_CPU" in fitted.variables) == on_cpu


@pytest.mark.parametrize(("visible", "gpus"), [(None, [0, 1, 2, 3]), ("4,5,6,7", [4, 5, 6, 7])])
def test_deepspeed_reads_the_true_topology_and_keeps_to_this_nodes_gpus(read, child, visible, gpus):
    from deepspeed.launcher import runner

    environ = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    fitted = read("deepspeed --num_gpus 4 --module pkg --x", **environ).prepare(child)
    got = runner.parse_args(fitted.argv[1:])
    pool = runner.parse_inclusion_exclusion(runner.fetch_hostfile(got.hostfile), got.include, "")
    assert list(pool.values()) == [gpus, gpus]
    assert (got.no_ssh, got.node_rank, got.master_addr, got.num_gpus) == (True, 1, "10.0.0.5", -1)
    assert (got.module, got.user_script, got.user_args) == (True, "pkg", ["--x"])


def test_we_know_every_switch_of_the_real_parsers(monkeypatch):
    """One that is taken for a flag with a value would swallow the script."""
    from accelerate.commands.launch import launch_command_parser
    from deepspeed.launcher import runner
    from torch.distributed.run import get_args_parser

    monkeypatch.setattr("argparse.ArgumentParser.parse_args", lambda parser, args: parser)
    for launcher, parser in (
        (torchrun.TORCHRUN, get_args_parser()),
        (accelerate.ACCELERATE, launch_command_parser()),
        (deepspeed.DEEPSPEED, runner.parse_args([])),
    ):
        for action in parser._actions[1:]:  # after --help
            for spelling in action.option_strings:
                is_switch = launcher.grammar.name_of(spelling) in launcher.grammar.switches
                assert is_switch == (action.nargs == 0), spelling


def test_a_later_versions_switch_does_not_swallow_the_script(read):
    assert read("torchrun --novel t.py --nnodes 8").line.script == ("t.py", "--nnodes", "8")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("torchrun --standalone t.py", "--standalone: the job has 2 nodes"),
        ("torchrun --nnodes=2 --node_rank=0 t.py", "this node's rank is 1"),
        ("torchrun --nnodes=8 t.py", "contradicts the job"),
        ("torchrun --rdzv_backend=c10d --rdzv_endpoint=localhost:0 t.py", "node is 10.0.0.5"),
        ("accelerate launch --num_machines 2 --num_processes 4 t.py", "the whole job"),
        ("deepspeed --num_nodes 2 --master_addr 10.9.9.9 t.py", "the main node is 10.0.0.5"),
        ("torchrun --nnodes=2 --node_rank=1 --master_addr=10.0.0.5 --master_port=1 t.py", None),
        ("torchrun --rdzv_backend=c10d --rdzv_endpoint=main.internal:1 --node_rank=0 t.py", None),
        ("torchrun t.py", None),
        ("accelerate launch t.py", "each node would train alone"),
    ],
)
def test_a_launcher_out_of_reach_is_refused_only_for_what_is_untrue(read, child, line, said):
    if said:
        with pytest.raises(ConfigError, match=said):
            refuse_unless_true(read(line), child)
    else:
        refuse_unless_true(read(line), child)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -u t.py fit -- x", "python -u t.py --local-rank=3 fit -- x"),
        ("python -m pkg fit", "python -m pkg --local-rank=3 fit"),
        ("./t.py fit", "./t.py --local-rank=3 fit"),
        ("bash run.sh fit", "bash run.sh fit --local-rank=3"),
    ],
)
def test_where_the_local_rank_goes(command, expected):
    assert with_local_rank(command.split(), "dash", 3) == expected.split()


def test_deepspeed_has_only_one_spelling_of_the_local_rank(read, child):
    launch = read("deepspeed --no_local_rank t.py")
    assert "--no_local_rank" not in launch.prepare(replace(child, local_rank_arg="underscore")).argv
    with pytest.raises(ConfigError, match="only --local_rank"):
        launch.prepare(replace(child, local_rank_arg="dash"))


@pytest.mark.parametrize(("asked", "procs"), [(8, 4), (2, 2), (6, 6)])
def test_local_shares_a_machines_gpus_or_leaves_the_count_for_the_cpu(asked, procs):
    command = ["torchrun", f"--nproc_per_node={asked}", "t.py"]
    options = local_options(command, JobOptions(), 2, 4, Surroundings({}))
    assert (options.per_node, options.procs) == (True, procs)
