"""Runs one transfer in a short-lived process, so that the supervisor needs no boto3."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batchgang_runtime.model.phrases import describe_exit
from batchgang_runtime.protocol.files import ANSWER_MARK, Problem, TransferError
from batchgang_runtime.protocol.wire import read_record
from batchgang_runtime.system.processes.capture import capture
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.scripts import S3_WORKER

_PUT_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class S3Worker:
    children: Children
    say: Callable[[str], None]  # gets the worker's notices

    async def run(self, timeout_s: float, task: str, *arguments: str, stdin: bytes = b"") -> Any:
        """Returns the result of one of s3_worker.py's tasks. Raises TransferError.

        It runs with the container's own variables: a job's --env must not redirect its transfers.
        """
        argv = [sys.executable, S3_WORKER, task, *arguments]
        environ = _own_variables()
        code, output = await capture(self.children, argv, environ, timeout_s, self.say, stdin)
        answer = _answer_in(output)  # it holds, however the process ended afterwards
        if "result" in answer:
            return answer["result"]
        if "problem" in answer:
            raise TransferError(read_record(Problem, answer["problem"]))
        if code is None:
            advice = "If it is only slow, raise --transfer-timeout."
            raise TransferError(
                Problem(f"it did not finish in {timeout_s:g} s", advice, may_pass=True)
            )
        ending = describe_exit(code) if code else "gave no answer"
        raise TransferError(Problem(f"its process {ending}", "See the node's log."))

    async def put(self, text: str, bucket: str, key: str) -> None:
        """Needs no disk, which the job may have filled. Raises TransferError."""
        data = text.encode()
        await self.run(_PUT_TIMEOUT_S, "put", bucket, key, str(len(data)), stdin=data)


def _answer_in(output: str) -> dict[str, Any]:
    text = output.partition(ANSWER_MARK)[2].replace("\n", "")  # long lines arrive in pieces
    with contextlib.suppress(ValueError):
        return dict(json.JSONDecoder().raw_decode(text)[0])
    return {}


def _own_variables() -> dict[str, str]:
    """An empty or relative entry of PYTHONPATH would let the job's files shadow a library."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, folders))}
