"""The process that talks to AWS. Usage: s3_worker.py TASK ARGUMENT...

It prints its answer as JSON on standard output, and notices on standard error.
"""

import json
import os
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path

# By name, so that a process imports only its own task: a warm --data is mostly start-up.
_TASKS = {
    "fetch": "fetch:fetch_job",
    "await-request": "fetch:await_request",
    "stage": "data:stage_data",
    "unstage": "data:unstage_data",
    "baseline": "scan:write_baseline",
    "left-behind": "scan:find_left_behind",
    "mirror": "outputs:mirror",
    "keep-copying": "outputs:keep_copying",
    "put": "outputs:put_file",
    "time-spent": "limits:time_spent",
    "block-time-left": "limits:block_time_left",
}


def main(task: str, *arguments: str) -> None:
    from batchgang_runtime.protocol.files import ANSWER_MARK, TransferError

    run = pkgutil.resolve_name(f"batchgang_runtime.workers.s3.{_TASKS[task]}")
    try:
        answer = {"result": run(*arguments)}
    except TransferError as error:
        answer = {"problem": asdict(error.problem)}
    print(ANSWER_MARK + json.dumps(answer), flush=True)


if __name__ == "__main__":
    sys.path[:] = [each for each in sys.path if each != str(Path(__file__).resolve().parent)]
    sys.path.append(str(Path(__file__).parents[2]))
    main(*sys.argv[1:])
    sys.stderr.flush()
    os._exit(0)  # a transfer's thread may be stuck, and the node waits for this process
