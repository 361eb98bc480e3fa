"""What "cuda" means in a rank, as far as a CPU can show."""

from support.gang import NO_CHECK, SCRIPTS, python

# Each case is a fork, as CUDA starts only once in a process.
CASES = """
import torch
from support.imitation_cuda import calls

def untouched():
    torch.manual_seed(0)
    torch.nn.Linear(1, 1)(torch.ones(1))

def by_the_book():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

def another_gpu():
    torch.cuda.set_device(0)

def hides_the_rest():
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
    torch.cuda.init()

for case in (untouched, by_the_book, another_gpu, hides_the_rest):
    if os.fork() == 0:
        case()
        print(case.__name__, calls, flush=True)
        os._exit(0)
    os.wait()
"""


def test_cuda_starts_no_sooner_than_the_script_asks_and_the_scripts_own_choice_wins(gang):
    gang.pretend_gpus(2)
    command = python(f"if os.environ['LOCAL_RANK'] == '0': sys.exit()\n{CASES}")
    run = gang.single(command, *NO_CHECK, env={"PYTHONPATH": str(SCRIPTS.parent)})
    assert run.wait() == 0, run.output
    assert [line[9:] for line in run.output.splitlines() if line.startswith("[rank 1]")] == [
        "untouched []",
        "by_the_book ['init', 'set 1', 'set 1']",
        "another_gpu ['init', 'set 1', 'set 0']",
        "hides_the_rest ['init']",
    ]
