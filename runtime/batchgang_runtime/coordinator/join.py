"""The main node's wait for the others."""

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model.options import DEFAULT_PORT
from batchgang_runtime.system.tasks import now

_FIRST_NOTICE_S, _NOTICE_INTERVAL_S, _REPEAT_INTERVAL_S = 1.0, 3.0, 30.0


async def gather_nodes(gang: Gang) -> None:
    roster, own, timeout_s = gang.roster, gang.own, gang.options.join_timeout
    deadline = now() + timeout_s
    look_at, repeat_at, announced = now() + _FIRST_NOTICE_S, 0.0, None
    while not await gang.unless_troubled(lambda: roster.complete, min(look_at, deadline)):
        missing = roster.missing
        if gang.troubled:
            return
        if now() >= deadline:
            port = gang.options.port or DEFAULT_PORT
            gang.fail(verdicts.missing(missing, own.nodes, timeout_s, port))
            return
        if missing != announced or now() >= repeat_at:
            gang.console.say(notices.waiting(missing, own.nodes, deadline - now()))
            announced, repeat_at = missing, now() + _REPEAT_INTERVAL_S
        look_at = now() + _NOTICE_INTERVAL_S
    gang.console.say(notices.gang(own, gang.layout, roster.address_of))
    for warning in notices.option_warnings(own, gang.options):
        gang.console.warn(warning)
