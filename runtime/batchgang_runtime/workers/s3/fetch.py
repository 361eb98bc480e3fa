"""What a node reads from AWS: the job's description, code and secrets, and requests for stacks."""

import contextlib
import json
import os
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from batchgang_runtime.model.batch import NODE_INDEX
from batchgang_runtime.model.job_file import FEATURES, JobFile, JobPlace
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.unpack import unpack
from batchgang_runtime.workers.s3.aws import Progress, client, explained
from batchgang_runtime.workers.s3.secret_variables import read_secret
from batchgang_runtime.workers.s3.store import Listed, Store

_POLL_S = 5.0
_S3_ADVICE = "Check that it still exists, and that the job's role may read it."


def fetch_job(url: str, folder: str) -> dict[str, object]:
    place = JobPlace.from_url(url)
    with explained(f"reading {url}job.json", _S3_ADVICE):
        s3 = client("s3")
        text = s3.get_object(Bucket=place.bucket, Key=place.job_file_key)["Body"].read()
    with contextlib.suppress(Exception):  # the job can do without it
        _name_log_stream(s3, place)
    try:
        job = JobFile.from_json(text)
        if lacking := [each for each in job.needs if each not in FEATURES]:
            raise ValueError(f"it needs {', '.join(lacking)}, which this image's batchgang lacks")
    except ValueError as why:
        advice = "Submit with the version of batchgang that built the image, or deploy again."
        raise TransferError(Problem(f"{url}job.json cannot be used: {why}", advice)) from None
    secrets = {name: read_secret(name, text) for name, text in job.secrets.items()}
    if job.code_key:
        with (
            explained(f"downloading s3://{place.bucket}/{job.code_key}", _S3_ADVICE),
            tempfile.NamedTemporaryFile(dir=Path(folder).parent) as archive,
        ):
            facts = s3.head_object(Bucket=place.bucket, Key=job.code_key)
            code = Listed(job.code_key, facts["ContentLength"], facts["ETag"].strip('"'))
            progress = Progress("downloading the code", code.size)
            store = Store(place.bucket, advice_if_refused=_S3_ADVICE)
            for _, error in store.download([(code, archive.name)], progress):
                if error:
                    raise error
            unpack(archive.file, Path(folder))
    return {"job": job.to_json(), "secrets": secrets}


def _name_log_stream(s3: Any, place: JobPlace) -> None:
    """The log outlives Batch's record of the job, which is all else that names it."""
    no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with no_proxy.open(os.environ["ECS_CONTAINER_METADATA_URI_V4"], timeout=2) as answer:
        stream = json.load(answer)["LogOptions"]["awslogs-stream"]
    key = f"{place.streams_prefix}node-{int(os.environ[NODE_INDEX])}/{stream}"
    s3.put_object(Bucket=place.bucket, Key=key, Body=b"")


def await_request(bucket: str, key: str, answered: str) -> str:
    """Returns the first request at that key that is not the one already `answered`."""
    s3 = client("s3")
    while True:
        with contextlib.suppress(Exception):  # mostly NoSuchKey
            request: str = s3.get_object(Bucket=bucket, Key=key)["Body"].read(32).hex()
            if request and request != answered:
                return request
        time.sleep(_POLL_S)
