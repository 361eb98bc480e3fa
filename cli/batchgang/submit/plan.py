"""All that precedes a job: it reads the folder and asks AWS, and changes nothing."""

from __future__ import annotations

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from batchgang.aws.cluster import Cluster, FleetInfo, readable_secrets
from batchgang.aws.identity import URL_TAG, USER_TAG, caller_name
from batchgang.aws.pricing import hourly_price
from batchgang.aws.queues import REDEPLOY, newest_definition, queue_obstacle, read_queue
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.claims import SharedFolder
from batchgang.submit.data import check_data, make_room
from batchgang.submit.describe import (
    checkpoints_warning,
    command_warnings,
    describe_gang,
    describe_hold,
    describe_spares,
    hold_warning,
    lost_progress_warning,
)
from batchgang.submit.features import (
    Features,
    image_features,
    lacks,
    lost_files_warning,
    needed_features,
    refuse_missing_features,
)
from batchgang.submit.folder import Listing, list_folder, list_upload, requirements_in_upload
from batchgang.submit.launch_line import Upload, settle_launch_line
from batchgang.submit.limits import tell_of_the_block, with_limits
from batchgang.submit.request import definition_with_image, submit_request
from batchgang.submit.spec import JobSpec
from batchgang.submit.torch_pins import refuse_another_torch
from batchgang.submit.unexpanded import unexpanded_warnings
from batchgang.submit.unlisted_secrets import unlisted_secrets
from batchgang.watch.jobs.checkpoints import (
    CLAIMED_FOLDER,
    chosen_folder,
    folder_by_id,
    is_on_shared,
)
from batchgang.watch.jobs.receipts import Receipt
from batchgang.watch.jobs.submission import Submission
from batchgang_infra.names import CLUSTER_TAG, FLEET_TAG, JOBS_PREFIX
from batchgang_runtime.launchers.uv_run import Packages, plan_packages, uses_uv_itself
from batchgang_runtime.model.data_sets import DataSet
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobFile, JobPlace
from batchgang_runtime.model.options import VARIABLES, resolve_options
from batchgang_runtime.model.variables import CHECKPOINT_DIR

if TYPE_CHECKING:
    from mypy_boto3_batch.type_defs import (
        RegisterJobDefinitionRequestTypeDef,
        SubmitJobRequestTypeDef,
    )

_OF_CHECKPOINTS = (VARIABLES["checkpoints"], CLAIMED_FOLDER)


@dataclass(frozen=True)
class Plan:
    place: JobPlace
    listing: Listing | None
    job_file: JobFile  # as yet without its code's key
    own_definition: RegisterJobDefinitionRequestTypeDef | None
    request: SubmitJobRequestTypeDef
    receipt: Receipt
    folder_to_claim: SharedFolder | None = None  # a checkpoint folder that is not the job's own
    submission: Submission | None = None


def plan_job(aws: Aws, cluster: Cluster, spec: JobSpec, notices: Notices) -> Plan:
    fleet, size = cluster.fleet(spec.fleet), spec.size
    if size.total > fleet.max_nodes:
        asked = f"--nodes is {spec.nodes}"
        if size.spares:
            asked = f"--nodes {spec.nodes} and --spares {size.spares} need {size.total} hosts"
        raise ConfigError(
            f"{asked}, but fleet {fleet.name} allows {fleet.max_nodes}",
            "Ask for fewer, or raise its max_nodes in batchgang.toml and run `cdk deploy --all`.",
        )
    options, features = resolve_options({}, spec.variables), image_features(fleet, spec.image)
    refuse_missing_features(needed_features(spec, options), features, fleet.name)
    data = [DataSet.parse(each) for each in options.data]
    listing = _upload(spec, cluster, features, data)
    upload = Upload(spec.env, listing.root if listing else Path(), listing)
    spec = settle_launch_line(spec, fleet.gpus, upload, features, notices)
    requirements = requirements_in_upload(spec.requirements, listing)
    needs = needed_features(spec, resolve_options({}, spec.variables))
    needs += _settle_packages(spec, requirements, upload, None if spec.image else fleet.torch)
    refuse_missing_features(needs, features, fleet.name)
    job_file = JobFile(
        list(spec.command),
        dict(spec.env),
        dict(spec.secrets),
        requirements=requirements,
        checkpoint_id=spec.checkpoint_id,
        copy_checkpoints=spec.copy_checkpoints,
        links=dict(listing.links) if listing else {},
        needs=needs,
    )
    if obstacle := queue_obstacle(read_queue(aws, fleet), fleet, size.total):
        raise obstacle
    definition = newest_definition(aws, fleet.job_definition)
    if definition is None:
        raise ConfigError(f"fleet {fleet.name} has no active job definition", REDEPLOY)
    own = None
    if spec.image:
        own = definition_with_image(definition, spec.image, cluster.name, fleet.name)

    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    place = JobPlace(cluster.bucket, f"{JOBS_PREFIX}{stamp}-{secrets.token_hex(6)}/")
    if prefixes := [each for each in data if not each.outputs]:
        check_data(aws, cluster, fleet, size.total, prefixes, notices)
    if spec.secrets and (listed := readable_secrets(aws, cluster)) is not None:
        for warning in unlisted_secrets(spec.secrets, listed, cluster):
            notices.warn(warning)
    to_claim = _check_folders(aws, cluster, job_file, options.checkpoints, place, spec.all_before)
    if to_claim:
        spec = replace(spec, variables={**spec.variables, CLAIMED_FOLDER: to_claim.path})
    price, user = hourly_price(aws, fleet), caller_name(aws)
    spec, limits = with_limits(spec, fleet, options, price)
    request = submit_request(
        spec,
        queue=fleet.queue,
        definition_name=own["jobDefinitionName"] if own else fleet.job_definition,
        fleet_definition=definition,
        place=place,
        token=secrets.token_hex(16),
        own_tags={
            CLUSTER_TAG: cluster.name,
            FLEET_TAG: fleet.name,
            USER_TAG: user,
            URL_TAG: place.url,
        },
    )
    notices.say(describe_gang(fleet, spec.nodes, price))
    if size.spares:
        notices.say(describe_spares(size, price))
    for notice in limits:
        notices.say(notice)
    tell_of_the_block(aws, fleet, options, features, notices)
    if options.hold_on_failure:
        notices.say(describe_hold(size.total, options.hold_on_failure, spec.timeout_s, price))
    if listing:
        for notice in listing.notices:
            notices.say(notice)
    made = [*(each.folder for each in data), *filter(None, [options.checkpoints])]
    warnings = [
        *(command_warnings(spec, listing, made) if listing else []),
        *unexpanded_warnings(spec.command, spec.env),
        checkpoints_warning(cluster, job_file, options.checkpoints),
        lost_progress_warning(cluster, size, options.checkpoints),
        hold_warning(cluster, options.hold_on_failure),
        lost_files_warning(spec, options, features, fleet.name),
    ]
    for warning in filter(None, warnings):
        notices.warn(warning)
    kept = {name: spec.variables[name] for name in _OF_CHECKPOINTS if name in spec.variables}
    receipt = Receipt(place.url, request["jobName"], fleet.queue, size.total, user, kept)
    return Plan(place, listing, job_file, own, request, receipt, to_claim, _submission(spec, fleet))


def _submission(spec: JobSpec, fleet: FleetInfo) -> Submission | None:
    """With the fleet's name, as the cluster may have several by the time that it is read."""
    if not spec.submission:
        return None
    options = {"fleet": fleet.name, **spec.submission.options}
    return replace(spec.submission, options=options, image=spec.image or fleet.image)


def _settle_packages(
    spec: JobSpec, file: str | None, upload: Upload, torch: str | None
) -> list[str]:
    """Returns the features that they need. An older image leaves `uv run` to a uv of its own."""
    packages, _ = plan_packages(spec.command, file, upload)
    if packages:
        refuse_another_torch(packages, upload, torch)
    if uses_uv_itself(spec.command, upload):
        refuse_another_torch(Packages(project="."), upload, torch)
    from_the_flag, _ = plan_packages([], file, upload)
    return ["uv"] if from_the_flag and from_the_flag.project else []


def _upload(
    spec: JobSpec, cluster: Cluster, features: Features, data: list[DataSet]
) -> Listing | None:
    if not spec.folder:
        return None
    links = spec.stored_links
    listing = list_folder(spec.folder) if links is None else list_upload(spec.folder, links)
    not_made = [
        name
        for name, target in listing.links.items()
        if lacks(features, "links") or (cluster.shared == "none" and is_on_shared(target))
    ]
    return make_room(listing.without_links(not_made), data)


def _check_folders(
    aws: Aws,
    cluster: Cluster,
    file: JobFile,
    own: str | None,
    place: JobPlace,
    before: Collection[str],
) -> SharedFolder | None:
    """Refuses checkpoint folders that are in use. Returns the one that the job must claim."""
    if cluster.shared == "none":
        return None
    folder = chosen_folder(file, own)
    resumed = file.checkpoint_id and folder_by_id(file.checkpoint_id)
    if resumed and folder != resumed and CHECKPOINT_DIR not in file.env:
        raise ConfigError(
            f"--resume chooses {resumed}, but --checkpoints {own} leads to {folder}",
            "Name a folder that is not behind a link.",
        )
    if source := file.copy_checkpoints:
        source = source if source.startswith("/") else folder_by_id(source)
        if source == folder:
            raise ConfigError(
                f"--from would copy {source} onto itself",
                "Choose another checkpoint folder, or go on in that one with --resume.",
            )
        SharedFolder(cluster, source, place.url, before).require_free(aws)
    if not folder or not is_on_shared(folder):
        return None
    shared = SharedFolder(cluster, folder, place.url, before)
    shared.require_free(aws)
    return shared
