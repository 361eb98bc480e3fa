"""Reading the config and the files that it names, and the page that documents it."""

import re
import subprocess
import sys
import typing

import pytest
from pydantic import BaseModel
from sample_configs import ROOT, STARTER, STARTER_TEXT, config, fleet, tomllib

from batchgang_infra.config.load import load_config, parse_config
from batchgang_infra.model.schema import ClusterConfig
from batchgang_runtime.model.errors import ConfigError

REFERENCE = ROOT / "docs/config.md"
WINDOWS_TEXT = STARTER_TEXT.replace("\n", "\r\n")


def refusal(read, *args):
    with pytest.raises(ConfigError) as raised:
        read(*args)
    return raised.value.full_text


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(WINDOWS_TEXT.encode("utf-8-sig"), id="notepad"),
        pytest.param(WINDOWS_TEXT.encode("utf-16"), id="powershell"),
        pytest.param(STARTER_TEXT.replace("\n", "\r").encode(), id="carriage returns"),
        pytest.param(STARTER_TEXT.replace('"us-east-1', '" US-East-1').encode(), id="capitals"),
    ],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, saved):
    (tmp_path / "batchgang.toml").write_bytes(saved)
    assert load_config(tmp_path / "batchgang.toml") == parse_config(STARTER)


def test_the_case_of_an_instance_type_means_nothing():
    typed, clean = (config(fleets={"a": fleet(each)}) for each in ("P5.48xlarge", "p5.48xlarge"))
    assert parse_config(typed) == parse_config(clean)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("name = \u201cresearch\u201d".encode(), "Use straight quotes"),
        (b"name = research", "Text needs quotes"),
        (b'user_data = "C:\\Users\\setup.sh"', "Write paths with /"),
        ('name\u00a0= "research"'.encode(), "non-breaking space"),
        (b"```toml", "Remove the ``` lines"),
        ("# caf\u00e9".encode("cp1252"), "Save the file as UTF-8"),
    ],
)
def test_what_is_not_toml_is_shown_with_its_line(tmp_path, line, advice):
    (tmp_path / "batchgang.toml").write_bytes(b"# first\n" + line + b"\n")
    message = refusal(load_config, tmp_path / "batchgang.toml")
    assert "line 2" in message
    assert advice in message


def test_without_a_config_the_message_says_how_to_get_one(tmp_path):
    assert "batchgang init" in refusal(load_config, tmp_path / "batchgang.toml")
    assert "cannot be read" in refusal(load_config, tmp_path)


NAMING_FILES = config(
    fleets={"a": fleet(user_data="host\\extra.sh")}, images={"gpu": {"requirements": "needs.txt"}}
)


def write_named(folder, script="#!/bin/bash\n", requirements="einops\n"):
    (folder / "host").mkdir()
    (folder / "host/extra.sh").write_text(script, "utf-8-sig", newline="\r\n")
    (folder / "needs.txt").write_text(requirements, "utf-16", newline="\r\n")


def test_named_files_from_windows_reach_linux_clean(tmp_path):
    needs = "# was file:wheels\n-f https://example.com/wheels\neinops\n"
    write_named(tmp_path, "#!/bin/bash\necho hi\n", needs)
    project = parse_config(NAMING_FILES, tmp_path)
    assert project.user_data == {"a": "#!/bin/bash\necho hi\n"}
    assert project.requirements == {"gpu": needs}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"script": "echo hi\n"}, "fleets.a.user_data: the file must start with #!"),
        ({"script": "#!" + "x" * 14_000}, "bytes too long for EC2"),
        ({"requirements": "-r base.txt\n"}, "images.gpu.requirements: '-r base.txt' names a local"),
        ({"requirements": "-e .\n"}, "'-e .' names a local path"),
        ({"requirements": "ours @ file:///ours\n"}, "names a local path"),
    ],
)
def test_a_named_file_that_could_not_work_is_refused(tmp_path, files, expected):
    write_named(tmp_path, **files)
    assert expected in refusal(parse_config, NAMING_FILES, tmp_path)


def test_a_named_file_that_is_missing_is_refused(tmp_path):
    assert "user_data: host\\extra.sh: cannot be" in refusal(parse_config, NAMING_FILES, tmp_path)


def test_the_starters_commented_examples_are_valid(tmp_path):
    (tmp_path / "requirements.txt").touch()
    uncommented = re.sub(r"(?m)^# (?=\[|\w+ = )", "", STARTER_TEXT)
    project = parse_config(tomllib.loads(uncommented), tmp_path)
    assert list(project.config.fleets) == ["cpu", "gpu", "h100"]
    assert project.config.network.vpc_id


def test_reading_a_config_loads_no_cdk():
    code = "import sys, batchgang_infra.app; sys.exit('jsii' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=200).returncode == 0


def schema_keys(model, table=""):
    for name, field in model.model_fields.items():
        inner, path = field.annotation, f"{table}.{name}".lstrip(".")
        if typing.get_origin(inner) is dict:
            inner, path = typing.get_args(inner)[1], f"{path}.NAME"
        if not typing.get_origin(inner) and issubclass(inner, BaseModel):
            yield from schema_keys(inner, path)
        else:
            yield (table, name), field


def documented_keys():
    """A heading names its tables, and each row below starts with a key and its default."""
    for section in REFERENCE.read_text("utf-8").split("\n## "):
        for table in re.findall(r"`\[(.+?)\]`", section.partition("\n")[0]) or [""]:
            for key, default in re.findall(r"(?m)^\| `(\w+)` \| *(.*?) *\|", section):
                yield (table.replace('"', ""), key), default


def test_the_reference_has_every_key_and_no_other_with_its_default():
    schema, documented = dict(schema_keys(ClusterConfig)), dict(documented_keys())
    assert documented.keys() == schema.keys()
    for key, field in schema.items():
        if field.is_required():
            assert documented[key] == "required", key
        elif isinstance(field.default, str | int):
            assert tomllib.loads(f"x = {documented[key].strip('`')}")["x"] == field.default, key


def test_the_references_examples_are_valid():
    least, *additions = re.findall(r"```toml\n(.*?)```", REFERENCE.read_text("utf-8"), re.DOTALL)
    project = parse_config(tomllib.loads("\n".join([least, *additions])))
    assert project.config.instance_types
