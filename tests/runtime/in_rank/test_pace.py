import subprocess
import sys

import pytest

from batchgang_runtime.in_rank.pace import Pace

OPTIMIZERS = """
import torch
from batchgang_runtime.in_rank.pace import Pace, count_steps
count_steps(steps := Pace(), torch)
model = torch.nn.Linear(2, 2)
optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]
for _ in range(5):
    for microbatch in range(3):
        model(torch.ones(2)).sum().backward()
    for each in optimizers * 2:
        each.step()
print(steps.count)
"""


def test_the_pace_is_unknown_at_first_and_falls_while_no_step_ends():
    pace = Pace()
    assert pace.take(1) == ([], None)
    pace.note(2)
    assert pace.take(3) == ([2], None)
    pace.note(12)
    assert pace.take(13) == ([2, 12], 0.1)
    assert pace.take(18) == ([12], 0.1)
    assert pace.take(112) == ([12], 0.01)


def test_very_fast_steps_take_bounded_room():
    pace = Pace()
    for step in range(100_000):
        pace.note(step / 20_000)
    ends, per_s = pace.take(5)
    assert len(ends) < 5000 and per_s == pytest.approx(20_000)


@pytest.mark.slow
def test_several_optimizers_and_microbatches_are_one_step():
    done = subprocess.run([sys.executable, "-c", OPTIMIZERS], capture_output=True, text=True)
    assert done.stdout == "5\n", done.stderr
