"""How far a job has come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batchgang_runtime.coordinator.check.run import CheckResult
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.generation import Generation
from batchgang_runtime.coordinator.states import State, new_state_machine
from batchgang_runtime.model.check_summary import Finding
from batchgang_runtime.model.state_machine import StateMachine


@dataclass
class Progress:
    """The coordinator moves it on. Its inbox and its report only read it."""

    generation: Generation
    states: StateMachine[State] = field(default_factory=new_state_machine)
    check: CheckResult | None = None  # of the latest that was not cut short
    startup_s: dict[str, float] = field(default_factory=dict)
    is_staged: bool = False  # from then on, the gang holds only nodes that train

    @property
    def gang(self) -> Gang:
        return self.generation.gang

    @property
    def findings(self) -> Sequence[Finding]:
        return self.check.summary.findings if self.check else ()
