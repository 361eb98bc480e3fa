"""`batchgang submit`: plans a job, sends it, and follows it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from batchgang.aws.cluster import open_cluster
from batchgang.aws.errors import aws_errors
from batchgang.notices import Notices
from batchgang.submit.plan import Plan, plan_job
from batchgang.submit.send import SubmitInDoubtError, send_job
from batchgang.submit.spec import JobSpec
from batchgang.submit.upload import hash_folder
from batchgang.watch import api
from batchgang.watch.follow import follow
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED, bad_input
from batchgang_runtime.system.report_store import prepare_report, write_report


@aws_errors()
def show_plan(spec: JobSpec, cluster_name: str | None, region: str | None) -> None:
    notices = Notices()
    plan = plan_job(*open_cluster(cluster_name, region), spec, notices)
    print(json.dumps(_as_data(plan, notices), indent=2))
    notices.say("dry run: nothing was uploaded or submitted")


def run_submit(
    make_spec: Callable[[], JobSpec],
    cluster_name: str | None,
    region: str | None,
    *,
    detach: bool = False,
    report_file: str | None = None,
) -> int:
    """Returns the job's exit code. Bad flags come out of `make_spec`, and so reach the report."""
    notices = Notices()
    if report_file:
        prepare_report(report_file)
    try:
        spec = make_spec()
        with aws_errors():
            aws, cluster = open_cluster(cluster_name, region)
            plan = plan_job(aws, cluster, spec, notices)
            job_id = send_job(aws, plan, notices)
    except ConfigError as error:
        if report_file and not isinstance(error, SubmitInDoubtError):
            with suppress(OSError):  # the refusal matters more
                write_report(report_file, Report(bad_input(error)))
        raise
    notices.say(f"submitted {spec.job_name} as job {job_id}")
    notices.say(f"files: {plan.place.url}")
    if detach:
        print(job_id)
        where = f"{job_id} --cluster {cluster.name} --region {cluster.region}"
        notices.say(f"Follow it: batchgang logs -f {where}")
        return 0
    with aws_errors():
        exit_code = follow(aws, cluster, job_id)
    try:
        if report_file:
            write_report(report_file, api.report(aws, job_id))
    except (ConfigError, OSError) as error:  # such as after Ctrl-C, when the job still runs
        notices.warn(f"{report_file} was not written: {error}")
        return exit_code or EXIT_MISCONFIGURED
    return exit_code


def _as_data(plan: Plan, notices: Notices) -> dict[str, object]:
    job_file, listing = plan.job_file, plan.listing
    upload = None
    if listing:
        job_file = replace(job_file, code_key=hash_folder(listing, notices))
        upload = {"bytes": listing.size, "entries": [entry.name for entry in listing.entries]}
    return {
        "upload": upload,
        "job_file": json.loads(job_file.to_json()),
        "submission": json.loads(plan.submission.to_json()) if plan.submission else None,
        "register_job_definition": plan.own_definition,
        "submit_job": plan.request,
    }
