"""When a job that stands still is stopped."""

import math
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis.hangs.survey import Stall
from batchgang_runtime.model.verdict import Cause, Verdict
from batchgang_runtime.protocol.hangs import look_interval_s, notice_after_s

_LOOKS_OF_LEAD = 6  # a node's clocks start a few looks after torch's, and a survey takes time


@dataclass(frozen=True)
class Deadlines:
    """A timeout of 0 never ends."""

    hang_timeout_s: float
    idle_timeout_s: float

    @property
    def notice_s(self) -> float:
        return notice_after_s(self.hang_timeout_s, self.idle_timeout_s)

    @property
    def wait_s(self) -> float:
        """For ranks that wait. They do nothing either, so both timeouts hold."""
        return min(self.hang_timeout_s or math.inf, self.idle_timeout_s or math.inf)

    @property
    def wait_option(self) -> str:
        is_idle_first = self.wait_s < (self.hang_timeout_s or math.inf)
        return "--idle-timeout" if is_idle_first else "--hang-timeout"

    def left_s(self, stall: Stall) -> float:
        """Until the job is stopped, if nothing changes."""
        if stall.verdict.cause is Cause.RANK_FAILED and self.wait_s < math.inf:
            # It has failed, so all that is worth waiting for is a clean-up that is at work.
            return min(self.notice_s - stall.stalled_s, self.wait_s - stall.waited_s)
        return min(self._limit_s(stall) - stall.stalled_s, self._left_before_torch_s(stall))

    def outlook(self, stall: Stall) -> str:
        limit_s = self._limit_s(stall)
        if limit_s == math.inf:
            is_idle = stall.verdict.cause is Cause.IDLE
            why = "no --idle-timeout is set" if is_idle else "--hang-timeout is 0"
            return f"the job is left running, as {why}"
        if stall.verdict.cause is Cause.RANK_FAILED:
            return f"the job is stopped once that rank is idle, or {limit_s:g} s after its error"
        return f"the job is stopped once no rank has made progress for {limit_s:g} s"

    def verdict(self, stall: Stall) -> Verdict:
        """For a stall that has no time left."""
        verdict, limit_s = stall.verdict, self._limit_s(stall)
        if verdict.cause is Cause.RANK_FAILED:
            return verdict
        why = f"Nothing made progress for {limit_s:g} s."
        if stall.stalled_s < limit_s:
            why = (
                f"Nothing made progress for {stall.stalled_s:.0f} s, and torch's own timeout of "
                f"{stall.torch_timeout_s:g} s was about to end the job."
            )
        return replace(verdict, advice=f"{why} {verdict.advice}")

    def _limit_s(self, stall: Stall) -> float:
        if stall.verdict.cause is Cause.IDLE:
            return self.idle_timeout_s or math.inf
        return self.wait_s

    def _left_before_torch_s(self, stall: Stall) -> float:
        """torch's abort says less than our verdict. A shorter timeout is the script's own wish."""
        if stall.torch_timeout_s < self.wait_s:
            return math.inf
        lead_s = _LOOKS_OF_LEAD * look_interval_s(self.notice_s)
        return max(stall.torch_timeout_s - lead_s - stall.waited_s, self.notice_s - stall.stalled_s)
