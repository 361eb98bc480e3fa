"""Describes what users rely on as JSON, and lists what a later description breaks.

Running this file prints the description of whichever batchgang that Python has installed.
In a description, a dict may gain keys and a list may gain entries at its end. A new entry that
says `"required": true` is a break, as no existing caller gives it.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import os
import re
import sys
import tempfile
from importlib.metadata import distribution
from operator import attrgetter
from pathlib import Path
from unittest import mock

_PYTHON_NAMES = {
    "batchgang.client": "Client JobOptions Report Outcome LogLine ConfigError AwsError "
    "StillRunningError SubmitInDoubtError",
    "batchgang_runtime": "launch JobFailedError ConfigError",
    "batchgang_runtime.main": "main",
    "batchgang_infra.app": "main",
    "batchgang_infra.config.load": "parse_config load_config",
}
_CDK_NAMES = {
    "batchgang_infra.stacks": "add_stacks",
    "batchgang_infra.constructs.cluster": "Cluster",
    "batchgang_infra.constructs.images": "Images",
    "batchgang_infra.constructs.storage": "Storage",
    "batchgang_infra.constructs.network": "Subnets",
}
_CLUSTER_ATTRIBUTES = (
    "access.job_role access.host_role access.submitter_policy security_group.group_id subnets"
)
_FLEET_ATTRIBUTES = "launch_template compute_environment queue job_definition"
_VARIABLES = (
    "CLUSTER CONFIG TOKEN JOB_URL OUTPUT_DIR CHECKPOINT_DIR SHARED_DIR SCRATCH_DIR PEERS NO_PROBE "
    "WAIT_FOR_READER INSTANCE_TYPE EXPECTED_GPUS EXPECTED_EFAS LINE_RATE_GBIT_S IOMMU HOST_SYS_DIR "
    "BUCKET FLEET BENCH"
)


def breaks(released, today, path=""):
    """Yields a line for each thing that is gone, has changed, or is new and required."""
    if isinstance(released, list) and isinstance(today, list):
        released, today = dict(enumerate(released)), dict(enumerate(today))
    if not (isinstance(released, dict) and isinstance(today, dict)):
        if released != today:
            yield f"{path} was {released!r} and is {today!r}"
        return
    for key, value in released.items():
        if key in today:
            yield from breaks(value, today[key], f"{path}/{key}")
        else:
            yield f"{path}/{key} is gone: it was {value!r}"
    for key in today.keys() - released.keys():
        if isinstance(today[key], dict) and today[key].get("required"):
            yield f"{path}/{key} is new and required: {today[key]!r}"


def commands():
    import typer.main

    from batchgang.main import app

    root = typer.main.get_command(app)
    described = {f"batchgang {name}": _command(each) for name, each in root.commands.items()}
    return {"batchgang": _command(root), **described, "batchgang-node": _node_command()}


def _command(command):
    arguments, flags = [], {}
    for each in command.params:
        facts = {"required": each.required, "default": _plain(each.default), "words": each.nargs}
        if each.param_type_name == "argument":
            arguments.append({"name": each.name, **facts})
        else:
            facts |= {"switch": each.is_flag, "repeats": each.multiple, "long": _long(each.opts)}
            flags |= dict.fromkeys(each.opts + each.secondary_opts, facts)
    return {"arguments": arguments, "flags": flags}


def _long(spellings):
    """Ties a short flag to its meaning."""
    return next(each for each in spellings if each.startswith("--"))


def _plain(value):
    return str(value) if isinstance(value, Path) else value


def _node_command():
    from batchgang_runtime.arguments import parse_arguments

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        _, command = parse_arguments(["--", "python", "train.py"])
    flags = {
        flag: {
            "required": each.required,
            "switch": each.nargs == 0,
            "long": _long(each.option_strings),
        }
        for each in parse.call_args.args[0]._actions
        for flag in each.option_strings
    }
    return {"command after --": command, "flags": flags}


def entry_points():
    return {each.name: each.value for each in distribution("batchgang").entry_points}


def options():
    from batchgang_runtime.arguments import BENCH_OPTIONS, OPTIONS

    return {
        each.flag: {"variable": each.variable, "default": each.default}
        for each in (*OPTIONS, *BENCH_OPTIONS)
    }


def variables():
    """Those that the code holds as a whole string. A mention in a message does not count."""
    strings = {
        node.value
        for package in ("batchgang", "batchgang_infra", "batchgang_runtime")
        for file in Path(importlib.import_module(package).__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant)
    }
    names = [f"BATCHGANG_{each}" for each in _VARIABLES.split()]
    return {name: "used" for name in names if name in strings}


def outcomes():
    from batchgang.client import Outcome

    verdict = sys.modules[Outcome.__module__]
    exit_codes = {
        "bad_node": verdict.EXIT_BAD_NODE,
        "misconfigured": verdict.EXIT_MISCONFIGURED,
        "hung": verdict.EXIT_HUNG,
        "stopped by SIGINT": verdict.EXIT_INTERRUPTED,
        "stopped by SIGTERM": verdict.EXIT_STOPPED,
    }
    return {"values": {each.name: each.value for each in Outcome}, "exit codes": exit_codes}


def python_names():
    from batchgang.client import Report

    records = {each.__name__: signature(each.__init__) for each in _records_in(Report)}
    return {**_described(_PYTHON_NAMES), "records in a Report": records}


def _records_in(kind):
    """The dataclasses that its fields hold, at any depth."""
    is_record = dataclasses.is_dataclass(kind)
    inner = [each.type for each in dataclasses.fields(kind)] if is_record else None
    for each in inner or getattr(kind, "__args__", ()):
        if dataclasses.is_dataclass(each):
            yield each
        yield from _records_in(each)


def _described(names):
    return {
        f"{module}.{name}": _object(getattr(importlib.import_module(module), name))
        for module, listed in names.items()
        for name in listed.split()
    }


def _object(thing):
    if not inspect.isclass(thing):
        return signature(thing)
    ours = [each for each in thing.__mro__ if each.__module__.startswith("batchgang")]
    members = {}
    for name in sorted({name for each in ours for name in vars(each)}):
        if name == "__init__" or not name.startswith("_"):
            member = getattr(thing, name)
            if isinstance(member, property):
                members[name] = "property"
            elif inspect.isfunction(member) or inspect.ismethod(member):
                members[name] = signature(member)
    bases = (each.__name__ for each in thing.__mro__[1:] if issubclass(each, Exception))
    return {"members": members, "caught as": dict.fromkeys(bases, True)}


def signature(function):
    """By kind, so that a parameter may be added at the end of either list."""
    described = {"positional": [], "keyword only": []}
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described[each.kind.name] = each.name
            continue
        facts = {"name": each.name, "kind": each.kind.name, "required": each.default is each.empty}
        if not facts["required"]:
            facts["default"] = repr(each.default)
        described["keyword only" if each.kind is each.KEYWORD_ONLY else "positional"].append(facts)
    return described


def constructs():
    quiet = {"JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION": "20", "CDK_VALIDATION": "false"}
    with mock.patch.dict(os.environ, quiet):
        from aws_cdk import App

    from batchgang_infra.app import feature_flags
    from batchgang_infra.config.load import parse_config
    from batchgang_infra.stacks import add_stacks

    fleets = {
        "cpu": {"instance_type": "c6i.large", "max_nodes": 2},
        "gpu": {"instance_type": "g5.12xlarge", "max_nodes": 2},
    }
    config = {"name": "research", "region": "us-east-1", "zone": "us-east-1a", "fleets": fleets}
    with tempfile.TemporaryDirectory() as folder:
        stacks = add_stacks(App(outdir=folder, context=feature_flags()), parse_config(config))
        cluster = stacks.cluster.node.find_child("Cluster")
        attributes = {
            "add_stacks()": _types(stacks, "data images cluster"),
            "Storage": _types(stacks.data.node.find_child("Storage"), "stores"),
            "Images.uris": dict.fromkeys(stacks.images.node.find_child("Images").uris, "str"),
            "Cluster": _types(cluster, _CLUSTER_ATTRIBUTES),
            "Cluster.fleets[]": _types(cluster.fleets["gpu"], _FLEET_ATTRIBUTES),
        }
    return {**_described(_CDK_NAMES), "attributes": attributes}


def _types(owner, paths):
    return {path: type(attrgetter(path)(owner)).__name__ for path in paths.split()}


def deployed_names():
    from batchgang_infra import names

    cluster = names.Names("research")
    return {
        **{key: value for key, value in vars(names).items() if re.fullmatch("[A-Z][A-Z_]+", key)},
        "stack": cluster.stack("data"),
        "parameter": cluster.parameter("fleets/gpu"),
        "fleet": cluster.fleet("gpu"),
        "own_job_definition": cluster.own_job_definition("gpu_0123"),
        "repository": cluster.repository,
    }


PARTS = (
    commands,
    entry_points,
    options,
    variables,
    outcomes,
    python_names,
    constructs,
    deployed_names,
)

if __name__ == "__main__":
    print(json.dumps({part.__name__: part() for part in PARTS}, indent=1))
