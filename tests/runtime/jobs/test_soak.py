"""A few of the random jobs that `make bench ONLY=soak` runs by the hundred."""

import pytest

from support.soak import draw, play


@pytest.mark.parametrize("seed", range(8))
def test_a_random_job_gets_a_right_verdict(gang, seed):
    play(draw(seed), gang)
