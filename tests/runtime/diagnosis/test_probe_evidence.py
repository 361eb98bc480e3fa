"""Which of a launcher's workers is the cause."""

import math

import pytest

from batchgang_runtime.diagnosis.exits.evidence import Evidence
from batchgang_runtime.diagnosis.exits.probe_evidence import ProcessEnd, of_a_launcher, of_a_rank
from batchgang_runtime.protocol.control import Worker

ECHO, OWN = "RuntimeError: [pair.cc:547] Connection closed by peer", "ValueError: bad batch"


def raised(rank, at, error):
    return ProcessEnd(
        100 + rank, rank, f"Traceback (most recent call last):\n{error}", at, at, True
    )


def ended(rank, at, *, shut_down=False):
    return ProcessEnd(100 + rank, rank, "", at, at, shut_down)


def torchrun(**codes):
    return [f"  exitcode  : {code} (pid: {100 + int(name[1:])})" for name, code in codes.items()]


@pytest.mark.parametrize(
    ("workers", "lines", "worker", "echo", "left_first"),
    [
        ([raised(4, 1, ECHO), raised(5, 2, OWN)], [], Worker(5), False, None),
        ([raised(4, 1, ECHO), ended(5, 2)], torchrun(r4=1, r5=-9), Worker(5, -9), False, None),
        ([raised(4, 1, ECHO), ended(5, 2)], torchrun(r4=1, r5=-15), Worker(4), True, None),
        ([raised(4, 1, ECHO), ended(5, 2)], [], Worker(4), True, None),
        ([raised(4, 2, ECHO), ended(5, 1)], [], Worker(5), False, None),
        ([ended(4, 1), ended(5, 2)], torchrun(r4=-6), Worker(4, -6), True, None),  # NCCL's abort
        ([raised(4, 2, ECHO), ended(5, 1, shut_down=True)], torchrun(r5=7),
         Worker(5, 7), False, None),
        ([raised(4, 2, ECHO), ended(5, 1, shut_down=True)], torchrun(r4=1), Worker(4), True, 5),
        ([raised(4, -99, OWN)], [], None, True, None),  # an earlier step of a shell script
        ([raised(4, 9, OWN), ended(5, 9)], [], None, True, None),  # after our SIGTERM
    ],
)  # fmt: skip
def test_the_first_real_cause_among_the_workers(workers, lines, worker, echo, left_first):
    found = of_a_launcher(Evidence(ECHO, ECHO, echo=True), workers, lines, now=10, asked_at=8)
    assert (found.worker, found.evidence.echo, found.left_first) == (worker, echo, left_first)


@pytest.mark.parametrize(("other_shut_down", "worker"), [(False, Worker(4)), (True, None)])
def test_without_codes_a_worker_that_left_is_blamed_only_if_the_rest_were_killed(
    other_shut_down, worker
):
    workers = [ended(4, 1, shut_down=True), ended(5, 2, shut_down=other_shut_down)]
    assert of_a_launcher(Evidence(), workers, [], 3, math.inf).worker == worker


@pytest.mark.parametrize(
    ("now", "asked_at", "error"), [(2, math.inf, OWN), (60, math.inf, ""), (2, 0.5, "")]
)
def test_an_exception_counts_unless_the_wrapper_went_on_or_we_caused_it(now, asked_at, error):
    assert of_a_rank(Evidence(), raised(0, 1, OWN), now, asked_at).evidence.error == error
