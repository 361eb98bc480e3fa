"""A running job's figures in words, for `status` and `top`. No I/O."""

from batchgang.watch.jobs.live import Reading
from batchgang_runtime.model.live import GangUse
from batchgang_runtime.model.phrases import duration, numbered

UNKNOWN = "unknown"


def pace(per_s: float, unit: str) -> str:
    if 0 < per_s < 1:
        return f"{1 / per_s:,.1f} s a {unit}"
    return f"{per_s:,.{2 if per_s < 10 else 1 if per_s < 100 else 0}f} {unit}s/s"


def gang_line(gang: GangUse, *, has_gpus: bool) -> str:
    parts = [f"Pace: {UNKNOWN}"]
    if gang.per_s is not None and gang.count is not None:
        parts = [f"Pace: {pace(gang.per_s, gang.unit)}, {gang.count:,} so far"]
    busy = UNKNOWN if gang.gpu_busy is None else f"{gang.gpu_busy:.0%}"
    parts.append(f"GPU use: {busy if has_gpus else 'no GPUs'}")
    if gang.waiting is not None:
        parts.append(f"Waiting for peers: {gang.waiting:.0%}")
    return ". ".join(parts) + "."


def live_lines(reading: Reading) -> list[str]:
    snapshot, lines = reading.snapshot, []
    if reading.is_stale:
        lines.append(f"No news from the main node for {duration(reading.age_s)}. Until then:")
    if snapshot.hold_s is not None:
        left = duration(snapshot.hold_s - reading.age_s)
        return [
            *lines,
            f"It has failed: {snapshot.failure}",
            f"Its nodes are held for {left} more.",
        ]
    if not (uses := [each.use for each in snapshot.nodes if each.use]):
        return [
            *lines,
            f"It is {snapshot.phase}. Figures come a few seconds after its ranks start.",
        ]
    lines.append(gang_line(snapshot.gang, has_gpus=any(each.gpus for each in uses)))
    if late := snapshot.stragglers:
        ranks = [each.rank for each in late if each.rank is not None]
        who = numbered("node", (each.node for each in late))
        who = f"{numbered('rank', ranks)} ({who})" if ranks else who
        place = f", at {late[0].place}" if late[0].place else ""
        lines.append(f"The gang loses {late[0].lost_share:.0%} of its time to {who}{place}.")
    return lines
