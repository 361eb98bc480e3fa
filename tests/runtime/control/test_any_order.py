"""A few of the random jobs that `make bench ONLY=soak` runs in memory by the thousand."""

import pytest

from support.in_memory import soak, swap_soak

# Stories of a main node that is cut off, and of a node that is lost with its trainer still running.
RARE = (1834, 1913, 4158, 6322, 8132, 8617)


@pytest.mark.parametrize("seed", [*range(300), *RARE])
def test_every_job_ends_and_its_verdict_is_earned(seed):
    soak.play_and_judge(seed)


@pytest.mark.parametrize("seed", range(200))
def test_a_job_with_spares_outlives_what_they_can_make_up_for(seed):
    swap_soak.play_and_judge(seed)
