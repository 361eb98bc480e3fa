"""Batch's actions. moto's own ignore node overrides and retries, and have no child jobs."""

from fake_aws.batch import records, resources, rules
from fake_aws.batch.job import Job
from fake_aws.batch.resources import is_named, refusal
from fake_aws.protocol import paged

_MOST_IDS = 100


def submit_job(tenant, region, request):
    queue = resources.find_queue(tenant, region, request["jobQueue"])
    definition = resources.find_definition(tenant, region, request["jobDefinition"])
    submission = rules.read_submission(request, queue, definition, tenant.plan.main_node)
    if any(each["jobId"] not in tenant.jobs for each in submission.depends_on):
        raise refusal("A job that this one depends on does not exist.")
    job = Job(tenant, region, submission)
    job.thread.start()
    tenant.jobs[job.id] = job
    return {"jobArn": job.arn, "jobId": job.id, "jobName": submission.name}


def describe_jobs(tenant, region, request):
    if len(request["jobs"]) > _MOST_IDS:
        raise refusal(f"Jobs list cannot contain more than {_MOST_IDS} ids.")
    found = []
    for wanted in request["jobs"]:
        job, node = _find_job(tenant, region, wanted)
        if job and not node and job.is_visible:
            found.append(records.parent(job))
        elif job and node.isdigit() and int(node) in job.tasks:
            found.append(records.node(job, int(node)))
    return {"jobs": found}


def list_jobs(tenant, region, request):
    filters = request.get("filters", [])
    if ("jobQueue" in request) == ("multiNodeJobId" in request) or len(filters) > 1:
        raise refusal("Give either jobQueue or multiNodeJobId, and at most one filter.")
    if filters and filters[0]["name"] == "AFTER_CREATED_AT" and "0" in filters[0]["values"]:
        raise refusal("No use of 0 as a time is known to work.")
    if "multiNodeJobId" in request:
        job, filters = _find_job(tenant, region, request["multiNodeJobId"])[0], []
        found = [records.node(job, node) for node in sorted(job.tasks)] if job else []
    else:
        queue = resources.find_queue(tenant, region, request["jobQueue"])
        jobs = reversed(list(tenant.jobs.values()))
        jobs = [job for job in jobs if job.is_visible and (job.is_indexed or not filters)]
        found = [records.parent(job) for job in jobs]
        found = [each for each in found if each["jobQueue"] == queue["jobQueueArn"]]
    if filters:
        found = [each for each in found if _passes(each, **filters[0])]
    else:
        found = [each for each in found if each["status"] == request.get("jobStatus", "RUNNING")]
    most = 100 if filters else 1000
    page, more = paged(found, request.get("nextToken"), min(request.get("maxResults", most), most))
    return {"jobSummaryList": [records.summary(each) for each in page], **more}


def cancel_job(tenant, region, request):
    _existing_job(tenant, region, request).cancel(request["reason"])
    return {}


def terminate_job(tenant, region, request):
    _existing_job(tenant, region, request).terminate(request["reason"])
    return {}


def describe_job_queues(tenant, region, request):
    found = resources.queues(tenant, region)
    return {"jobQueues": _selected(found, "jobQueueArn", request.get("jobQueues"))}


def describe_compute_environments(tenant, region, request):
    found = resources.environments(tenant, region)
    found = _selected(found, "computeEnvironmentArn", request.get("computeEnvironments"))
    for each in found:
        in_use = sum(
            job.submission.nodes * job.submission.needs("VCPU")
            for job in list(tenant.jobs.values())
            if job.status in ("STARTING", "RUNNING")
            and job.environment["computeEnvironmentArn"] == each["computeEnvironmentArn"]
        )
        desired = each.pop("desiredvCpus", in_use)
        each["computeResources"] = {**each["computeResources"], "desiredvCpus": desired}
    return {"computeEnvironments": found}


def describe_job_definitions(tenant, region, request):
    found = resources.definitions(tenant, region)
    found = _selected(found, "jobDefinitionArn", request.get("jobDefinitions"))
    for field in ("jobDefinitionName", "status"):
        found = [each for each in found if request.get(field, each[field]) == each[field]]
    page, more = paged(found[::-1], request.get("nextToken"), request.get("maxResults", 100))
    return {"jobDefinitions": page, **more}


def register_job_definition(tenant, region, request):
    rules.check_definition(request)
    made = resources.new_definition(region, request, resources.definitions(tenant, region))
    tenant.definitions.append(made)
    return {field: made[field] for field in ("jobDefinitionName", "jobDefinitionArn", "revision")}


def deregister_job_definition(tenant, region, request):
    definition = resources.find_definition(tenant, region, request["jobDefinition"])
    tenant.changes[definition["jobDefinitionArn"]]["status"] = "INACTIVE"
    return {}


def _find_job(tenant, region, wanted):
    job_id, _, node = wanted.rpartition("/")[2].partition("#")
    job = tenant.jobs.get(job_id)
    return job if job and job.region == region else None, node


def _existing_job(tenant, region, request):
    job, node = _find_job(tenant, region, request["jobId"])
    if not job or node:
        raise refusal(f"Job {request['jobId']} does not exist, or is a node of another.")
    return job


def _selected(found, arn_field, names):
    return [each for each in found if not names or any(is_named(each[arn_field], n) for n in names)]


def _passes(record, name, values):
    definition = record["jobDefinition"].partition("/")[2].partition(":")[0]
    tests = {
        "JOB_NAME": lambda value: rules.glob_matches(value.lower(), record["jobName"].lower()),
        "JOB_DEFINITION": lambda value: (
            value == record["jobDefinition"] or rules.glob_matches(value, definition)
        ),
        "AFTER_CREATED_AT": lambda value: record["createdAt"] > int(value),
        "BEFORE_CREATED_AT": lambda value: record["createdAt"] < int(value),
    }
    if name not in tests:
        raise refusal(f"Filter {name} is not supported.")
    return any(map(tests[name], values))


HANDLERS = {
    "batch:CancelJob": cancel_job,
    "batch:DeregisterJobDefinition": deregister_job_definition,
    "batch:DescribeComputeEnvironments": describe_compute_environments,
    "batch:DescribeJobDefinitions": describe_job_definitions,
    "batch:DescribeJobQueues": describe_job_queues,
    "batch:DescribeJobs": describe_jobs,
    "batch:ListJobs": list_jobs,
    "batch:RegisterJobDefinition": register_job_definition,
    "batch:SubmitJob": submit_job,
    "batch:TerminateJob": terminate_job,
}
