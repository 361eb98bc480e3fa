"""What `ls --json` and `status --json` say of any job."""

from datetime import datetime, timezone

from batchgang.aws.cluster import Cluster
from batchgang.watch.explain.states import state_of
from batchgang.watch.jobs.find import fleet_of
from batchgang.watch.jobs.record import Job
from batchgang_runtime.model.verdict import Verdict


def job_facts(cluster: Cluster, job: Job, verdict: Verdict | None = None) -> dict[str, object]:
    fleet = fleet_of(cluster, job)
    return {
        "id": job.id,
        "name": job.name,
        "status": job.status,
        "state": state_of(job, verdict),
        "reason": job.reason or None,
        "cancelled": job.cancelled,
        "fleet": fleet.name if fleet else None,
        "nodes": job.nodes,
        "user": job.user,
        "tags": {k: v for k, v in job.tags.items() if not k.startswith(("batchgang:", "aws:"))},
        "after": list(job.depends_on),
        "attempt": job.attempt,
        "created": iso_time(job.created_ms),
        "started": iso_time(job.started_ms),
        "stopped": iso_time(job.stopped_ms),
        "url": job.place.url if job.place else None,
    }


def cost_facts(node_hours: float, hourly_price: float | None) -> dict[str, object]:
    cost = None if hourly_price is None else round(node_hours * hourly_price, 6)
    return {"node_hours": round(node_hours, 6), "cost_usd": cost}


def iso_time(time_ms: int | None) -> str | None:
    if not time_ms:
        return None
    return datetime.fromtimestamp(time_ms / 1000, timezone.utc).isoformat(timespec="seconds")
