"""What reading a command and its scripts decides, before anything runs."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.preview import preview
from batchgang_runtime.launchers.scripts import read_script
from batchgang_runtime.launchers.shell_text import commands_in
from batchgang_runtime.launchers.start import options_for
from batchgang_runtime.launchers.topology import Shape
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import JobOptions

RUN = ["bash", "run.sh"]


@pytest.fixture
def holding(tmp_path):
    def write(text):
        (tmp_path / "run.sh").write_bytes(text.encode())
        (tmp_path / "inner.sh").write_text('torchrun --nproc_per_node "$1" t.py')
        (tmp_path / "sub").mkdir(exist_ok=True)
        (tmp_path / "sub/deep.sh").write_text("torchrun deep.py")
        (tmp_path / "joins.py").write_text("dist.init_process_group()")
        return Surroundings({}, tmp_path)

    return write


@pytest.mark.parametrize(
    ("text", "launch"),
    [
        ("cd . && A=1 deepspeed \\\n  t.py 2>&1 | tee log", "A=1 deepspeed t.py"),
        ("N=4\nexec torchrun --nproc_per_node=$N t.py", "exec torchrun --nproc_per_node=4 t.py"),
        ("torchrun --nproc_per_node=${N:-8} t.py > log", "torchrun --nproc_per_node=8 t.py"),
        ('A=(\n --nnodes 1 # one\n)\ntorchrun "${A[@]}" t.py', "torchrun --nnodes 1 t.py"),
        ('L="accelerate launch \\\n  -q"\nC="$L t.py"\nsrun $C', "accelerate launch -q t.py"),
        ('C="torchrun t.py"\nsrun bash -c "$C"', "torchrun t.py"),
        ('C="torchrun t.py"\neval $C', "torchrun t.py"),
        ("train() {\n  torchrun t.py\n}\ntrain", "torchrun t.py"),
        ('bash "$(dirname "$0")/inner.sh" 3', "torchrun --nproc_per_node 3 t.py"),
        ("$PYTHON -m torch.distributed.run t.py", "python -m torch.distributed.run t.py"),
        ("uv run -q --extra gpu torchrun t.py", "uv run -q --extra gpu torchrun t.py"),
        ("cd sub && bash deep.sh", "torchrun deep.py"),
        ('if [ -z "$RANK" ]; then RANK=0; fi\ntorchrun t.py', "torchrun t.py"),
        ("(( n = 1 << 3 ))\nnumactl -N 0 torchrun t.py", "numactl -N 0 torchrun t.py"),
        ("echo $'it\\'s 5\" wide'\n" + "a=$(date)\n" * 40 + "torchrun t.py", "torchrun t.py"),
        ('echo "\n' + "a=$(date) `a`\n" * 40 + "torchrun t.py", "torchrun t.py"),
        ("trl sft --config c.yaml", "trl sft --config c.yaml"),
    ],
)
def test_a_launch_is_found_and_its_script_runs_once_per_node(holding, text, launch):
    assert [each.words for each in read_script(RUN, holding(text)).launches] == [
        tuple(launch.split())
    ]
    options = options_for(RUN, JobOptions(), 2, 8, holding(text))
    assert options.per_node and options.starts_launcher


@pytest.mark.parametrize(
    "text",
    [
        "# torchrun t.py\npython t.py",
        "echo torchrun t.py\npip install deepspeed accelerate\npython t.py --deepspeed c.json",
        "cat <<EOF\ntorchrun t.py\nEOF\npython t.py",
        "accelerate config default\ntorchrun --help\npython t.py",
        'if [ -n "$LOCAL_RANK" ]; then python t.py; else torchrun t.py; fi',
        "python joins.py\ntorchrun --standalone eval.py",
    ],
)
def test_a_script_that_is_a_rank_stays_one(holding, text):
    assert options_for(RUN, JobOptions(), 2, 8, holding(text)) == JobOptions()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("N=8\ntorchrun --nnodes=$N t.py", "in run.sh, torchrun --nnodes=8 contradicts the job"),
        ("torchrun --nproc_per_node=12 t.py", "node's 8 GPUs"),
        ("torchrun t.py\r\n", "ends its lines with CR"),
        ("date\rtorchrun t.py\r", "ends its lines with CR"),
        ("torchrun a.py &\nsleep 1\ntorchrun b.py", "two launches side by side"),
        ("nohup torchrun a.py > log 2>&1 &", "in the background, where it would be killed"),
        ("torchrun a.py &\nP=$!\necho $P > pid", "in the background, where it would be killed"),
        ("#SBATCH --array=0-3\nsrun python t.py", "cannot honour #SBATCH --array=0-3"),
        ("#SBATCH --gres=gpu:16\nsrun python t.py", "16 GPUs a node, and these have 8"),
        ("srun --container-image x python t.py", "cannot honour srun --container-image x"),
        ("sbatch inner.sh 8", "calls sbatch"),
        ("A=$(srun -N1 -n1 cat ip)\nsrun python t.py", "which no other node sees"),
    ],
)
def test_what_cannot_be_corrected_is_refused(holding, text, said):
    with pytest.raises(ConfigError, match=said):
        preview(RUN, Shape(2, 8, None), holding(text))


@pytest.mark.parametrize(
    "text",
    [
        'if [ "$1" = big ]; then torchrun --nnodes=8 t.py; else torchrun t.py; fi',
        "N=8\n[ -f small ] && N=2\ntorchrun --nnodes=$N t.py",
        "torchrun --nnodes=$(cat nodes) --nproc_per_node=$GPUS t.py",
        "torchrun --nnodes=${WORLD_SIZE:-4} t.py",
        "function old {\n srun --pty bash\n}\nsrun --version\nexit 0\nsrun --pty bash",
        "torchrun a.py &\nwait\ntorchrun b.py",
        "trap wait EXIT\ntorchrun a.py &\necho started",
        "torchrun a.py &\necho started\ntail --pid $! -f log\necho done",
    ],
)
def test_what_only_running_can_tell_is_not_refused(holding, text):
    assert not preview(RUN, Shape(2, 8, None), holding(text)).warnings


def test_a_script_that_calls_itself_is_read_to_a_depth(holding):
    assert len(read_script(RUN, holding("bash run.sh\n" * 50)).sources) <= 16


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"'\"`$(){}<>|&;\\#\n =a", "<<E", "export", "srun", "-c", "sh"])))
def test_any_text_can_be_read(pieces):
    text = "".join(pieces)
    script = read_script(["sh", "-c", text], Surroundings({}))
    assert all(each.words for each in script.commands) and not script.launches


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ;&|<>#"\\()\n', min_size=1), max_size=4))
def test_quoted_words_come_back_whole(words):
    words = [each.replace("\\\n", "") or "a" for each in words]
    [command] = commands_in(shlex.join(["run", *words]), {}, lambda _: False)
    assert command.words == ("run", *words)
