"""The main node's wait for the others."""

from collections.abc import Callable, Collection

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model.options import DEFAULT_PORT
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.system.tasks import now

_FIRST_NOTICE_S, _NOTICE_INTERVAL_S, _REPEAT_INTERVAL_S = 1.0, 3.0, 30.0
_SPARE_PATIENCE_S = 5.0  # every other node idles meanwhile, and a spare can be admitted later


async def gather_nodes(gang: Gang, deadline: float) -> None:
    roster, own = gang.roster, gang.own
    look_at, repeat_at, announced = now() + _FIRST_NOTICE_S, 0.0, None

    def joined() -> Collection[int]:
        return gang.members & roster.members.keys()

    while not await await_enough(gang, joined, lambda: gang.nodes, min(look_at, deadline)):
        missing = roster.missing
        if gang.troubled:
            return
        if now() >= deadline:
            verdict = verdict_on_the_missing(gang)
            if len(joined()) < gang.size.least:
                gang.fail(verdict)
                return
            gang.console.warn(verdict.summary)
            break
        if missing != announced or now() >= repeat_at:
            gang.console.say(notices.waiting(missing, own.nodes, deadline - now()))
            announced, repeat_at = missing, now() + _REPEAT_INTERVAL_S
        look_at = now() + _NOTICE_INTERVAL_S
    roster.is_formed = True
    gang.set_nodes(gang.nodes)  # the main node may only now know how many ranks a node has
    if not gang.size.is_flexible:
        gang.console.say(notices.gang(gang.own, gang.layout, roster.address_of))
    for warning in notices.option_warnings(gang.own, gang.options):
        gang.console.warn(warning)


def verdict_on_the_missing(gang: Gang) -> Verdict:
    timeout_s, port = gang.options.join_timeout, gang.options.port or DEFAULT_PORT
    return verdicts.missing(gang.roster.missing, gang.own.nodes, timeout_s, port)


async def await_enough(
    gang: Gang,
    ready: Callable[[], Collection[int]],
    awaited: Callable[[], Collection[int]],
    deadline: float,
) -> bool:
    """Waits for as many of the gang's nodes as must train, and only a little for the rest."""

    def are_all() -> bool:
        return len(ready()) >= len(awaited())

    def are_enough() -> bool:
        return len(ready()) >= min(gang.size.wanted, len(awaited()))

    if not await gang.unless_troubled(are_enough, deadline):
        return False
    await gang.unless_troubled(are_all, now() + _SPARE_PATIENCE_S)
    return not gang.troubled and are_enough()
