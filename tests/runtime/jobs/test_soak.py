"""A few of the random jobs that `make bench ONLY=soak` runs by the hundred."""

import pytest

from support import soak, swap_soak


@pytest.mark.parametrize("seed", range(8))
def test_a_random_job_gets_a_right_verdict(gang, seed):
    soak.play(soak.draw(seed), gang)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_job_with_spares_outlives_its_losses(gang, seed):
    swap_soak.play(swap_soak.draw(seed), gang)
