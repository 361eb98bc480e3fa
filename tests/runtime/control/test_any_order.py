"""A few of the random jobs that `make bench ONLY=soak` runs in memory by the thousand."""

import pytest

from support.in_memory.soak import play_and_judge


@pytest.mark.parametrize("seed", range(300))
def test_every_job_ends_and_its_verdict_is_earned(seed):
    play_and_judge(seed)
