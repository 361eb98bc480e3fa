"""Calls a function as Lambda would. Usage: lambda_runner.py ARCHIVE HANDLER < EVENTS"""

import importlib
import json
import sys
import traceback
import uuid
from types import SimpleNamespace

IN_LAMBDA = {"boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3"}
OURS = {"batchgang", "batchgang_infra", "batchgang_runtime"}
TRIES = 3


class OnlyWhatLambdaHas:
    def find_spec(self, name, path=None, target=None):
        is_pythons = name.startswith("_sysconfigdata") or name in sys.stdlib_module_names
        if path is None and not is_pythons and name not in IN_LAMBDA | OURS:
            raise ModuleNotFoundError(f"Lambda has no {name}")


archive, handler = sys.argv[1:]
sys.path.insert(0, archive)
sys.meta_path.insert(0, OnlyWhatLambdaHas())
module_name, _, function = handler.rpartition(".")
module = importlib.import_module(module_name)
assert module.__file__.startswith(archive)
for event in json.load(sys.stdin):
    context = SimpleNamespace(aws_request_id=str(uuid.uuid4()))
    for _ in range(TRIES):
        try:
            getattr(module, function)(event, context)
            break
        except Exception:
            traceback.print_exc()
