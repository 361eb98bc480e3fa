import pytest

from batchgang_runtime.diagnosis.blame import decide
from batchgang_runtime.diagnosis.events import Fault, NodeLost, NodeSignalled, RankExit
from batchgang_runtime.diagnosis.restarts import Failure, can_restart, failure_signature, is_futile
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict, misconfigured
from batchgang_runtime.protocol.control import Exited
from batchgang_runtime.system.checkpoint_files import stamp_of

OOM = "OutOfMemoryError: 1.5 GiB at 0x7f3a"
OOM_AGAIN = OOM.replace("1.5", "20").replace("7f3a", "beef")


def run(error=OOM, ranks=(1,), collectives=100, saved=False, has_checkpoints=True, code=1):
    exited = Exited(0, code, False, False, error, error, True, True, 0)
    events = [RankExit(at, rank, rank, exited) for at, rank in enumerate(ranks)]
    failure = failure_signature(decide(events, Layout.main_first(13, 0, 1)), events, None)
    return Failure(failure, collectives, saved, has_checkpoints)


@pytest.mark.parametrize(
    ("now", "futile"),
    [
        (run(), True),
        (run(OOM_AGAIN, ranks=(12, 0, 1, 2), collectives=101), True),
        (run(collectives=10), True),  # it resumed, and failed at the same step
        (run(has_checkpoints=False), True),
        (run(saved=True), False),
        (run(collectives=500), False),
        (run(collectives=10, has_checkpoints=False), False),  # it may save elsewhere
        (run("KeyError: 'x'"), False),
        (run(code=2), False),
    ],
)
def test_only_the_same_failure_without_progress_is_futile(now, futile):
    assert is_futile(run(), now) is futile


def test_only_the_commands_own_trouble_is_restarted():
    failed, hung = Verdict(Outcome.FAILED, 1, ""), Verdict(Outcome.HUNG, 124, "")
    assert can_restart(failed, []) and can_restart(hung, [Fault(1, hung)])
    refusal = misconfigured(Cause.WRONG_LAUNCH, "", [], "")
    for event in (NodeLost(2, 1, "", "", False), NodeSignalled(2, 0, "", 15), Fault(2, refusal)):
        assert not can_restart(failed, [event])
    assert not can_restart(Verdict(Outcome.SUCCEEDED, 0, ""), [])


def test_the_stamp_follows_the_files(tmp_path):
    (tmp_path / "step-1").mkdir()
    assert stamp_of(tmp_path) is None
    (tmp_path / "step-1/shard").write_text("a")
    first = stamp_of(tmp_path)
    assert stamp_of(tmp_path) == first is not None
    (tmp_path / "step-1/shard").write_text("ab")
    assert stamp_of(tmp_path) != first
