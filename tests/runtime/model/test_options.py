from pathlib import Path

import pytest

from batchgang_runtime.arguments import parse_arguments
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import OPTIONS, JobOptions, option_flags, resolve_options


def test_the_defaults():
    options = resolve_options({}, {"BATCHGANG_GRACE": ""})
    assert (options.check, options.join_timeout, options.node_timeout) == ("strict", 1800, 30)
    assert (options.grace, options.procs, options.per_node) == (20, None, False)


def test_options_survive_the_trip_through_flags():
    options = JobOptions(procs=3, per_node=True, check="warn", grace=0.0, report="--odd name")
    flags, command = parse_arguments([*option_flags(options), "--", "run"])
    assert (resolve_options(flags, {}), command) == (options, ["run"])


@pytest.mark.parametrize(
    "value", ["nan", "inf", "-1", "1e99", "10 parsecs", "1 5h", "1h30", "5m5m", "1,5h", ""]
)
def test_a_bad_number_names_its_flag(value):
    with pytest.raises(ConfigError, match=r"^--grace is"):
        resolve_options({"grace": value}, {})


@pytest.mark.parametrize(
    "option", [o for o in OPTIONS if o.metavar == "TIME"], ids=lambda o: o.name
)
def test_every_time_is_typed_alike(option):
    assert list(map(option.parse, ["90", "90s", "10m", "2h", "1h 30m"])) == [
        90,
        90,
        600,
        7200,
        5400,
    ]


def test_the_dashes_before_a_command_are_optional():
    flags, command = parse_arguments(["--procs", "2", "--per-node", "run", "--procs", "--", "x"])
    assert (flags["procs"], command) == ("2", ["run", "--procs", "--", "x"])


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_every_option_is_in_the_manual(option):
    assert f"| `{option.flag}" in (Path(__file__).parents[3] / "docs/jobs.md").read_text()
