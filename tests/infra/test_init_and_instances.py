import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sample_configs import ROOT, STARTER_TEXT, tomllib
from synthesis import QUIET_NODE

from batchgang.main import main
from batchgang_infra.model.catalog import catalog


@pytest.fixture
def batchgang(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BATCHGANG_CONFIG", raising=False)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["batchgang", *words])
        with pytest.raises(SystemExit) as exited:
            main()
        return (exited.value.code or 0, *capsys.readouterr())

    return run


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_init_writes_the_same_config_and_app_as_the_checkouts(batchgang, tmp_path):
    code, output, _ = batchgang("init", "my cluster")
    written = contents(tmp_path / "my cluster")
    assert code == 0
    assert written.keys() == {"batchgang.toml", "app.py", "cdk.json", "train.py"}
    for name in ("batchgang.toml", "app.py"):
        assert written[name] == (ROOT / name).read_text()
    assert list(tomllib.loads(written["batchgang.toml"])["fleets"]) == ["cpu"]
    for text in (output, (ROOT / "README.md").read_text(), (ROOT / "docs/deploy.md").read_text()):
        steps = re.findall(r"(?m)^ *(?:npx aws-)?(?:cdk|batchgang) (bootstrap|doctor|deploy)", text)
        assert steps[:3] == ["bootstrap", "doctor", "deploy"]


@pytest.mark.slow
def test_a_new_folder_synthesizes_without_credentials_warnings_or_an_active_environment(
    batchgang, tmp_path
):
    batchgang("init")
    path = [each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent]
    synth = subprocess.run(
        json.loads((tmp_path / "cdk.json").read_text())["app"],
        shell=True,  # as the CDK CLI runs it
        env={
            **QUIET_NODE,
            "PATH": os.pathsep.join(path),
            "HOME": str(Path.home()),
            "CDK_OUTDIR": "cdk.out",
        },
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert (synth.returncode, synth.stderr) == (0, "")
    manifest = json.loads((tmp_path / "cdk.out/manifest.json").read_text())
    artifacts = manifest["artifacts"].values()
    assert len([each for each in artifacts if each["type"] == "aws:cloudformation:stack"]) == 3
    assert "missing" not in manifest  # look-ups, which need credentials

    # The CLI warns of these.
    (flags,) = [each["properties"]["flags"] for each in artifacts if "flag" in each["type"]]
    assert [
        name
        for name, flag in flags.items()
        if "userValue" not in flag
        and flag.get("unconfiguredBehavesLike", {}).get("v2", False) != flag["recommendedValue"]
    ] == []


def test_the_starter_script_learns_and_saves_its_model(batchgang, tmp_path, gang):
    batchgang("init")
    words = ["local", "--check", "off", "--", sys.executable, str(tmp_path / "train.py")]
    job = gang.start([sys.executable, "-m", "batchgang", *words])
    assert job.wait() == 0, job.output
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", job.output)]
    assert losses[-1] < losses[0] / 10
    assert list(tmp_path.rglob("model.pt"))


def test_init_never_overwrites(batchgang, tmp_path):
    batchgang("init")
    (tmp_path / "batchgang.toml").write_text("edited")
    (tmp_path / "train.py").unlink()
    code, output, _ = batchgang("init")
    assert code == 0
    assert "kept  batchgang.toml" in output
    assert "wrote train.py" in output
    assert (tmp_path / "batchgang.toml").read_text() == "edited"


@pytest.mark.parametrize("name", ["app.py", "cdk.json"])
def test_init_writes_nothing_beside_another_app(batchgang, tmp_path, name):
    (tmp_path / name).write_text("someone else's")
    code, _, errors = batchgang("init")
    assert code == 78
    assert f"{name} exists and is not batchgang's" in errors
    assert contents(tmp_path) == {name: "someone else's"}


def test_init_names_a_folder_that_it_cannot_use(batchgang, tmp_path):
    (tmp_path / "taken").touch()
    assert batchgang("init", "taken") == (78, "", "error: cannot use taken: File exists\n")


def test_instances_lists_each_type_on_one_line_with_its_network(batchgang):
    code, output, _ = batchgang("instances")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines()[1:]}
    assert code == 0
    assert list(rows) == list(catalog())
    assert rows["p5.48xlarge"] == "8 x H100 192 2048 30400 3200 32 x EFA"
    assert rows["g5.4xlarge"] == "1 x A10G 16 64 600 10 TCP, no EFA"


def test_instances_filters_and_prints_json_with_the_configs_own_types(batchgang, tmp_path):
    described = 'vcpus = 4\nmemory_gib = 8\nnetwork_gbit_s = 10\ncpu_vendor = "amd"\n'
    (tmp_path / "batchgang.toml").write_text(f'{STARTER_TEXT}[instance_types."p4z.x"]\n{described}')
    listed = json.loads(batchgang("instances", "P4", "--json")[1])
    assert [(each["name"], each["efas"]) for each in listed] == [
        ("p4d.24xlarge", 4),
        ("p4de.24xlarge", 4),
        ("p4z.x", 0),
    ]


def test_instances_still_helps_while_the_config_is_wrong(batchgang, tmp_path):
    (tmp_path / "batchgang.toml").write_text(STARTER_TEXT.replace("g5.12xlarge", "g5.huge"))
    code, output, errors = batchgang("instances", "--json")
    assert (code, len(json.loads(output))) == (0, len(catalog()))
    assert "fleets.gpu.instance_type" in errors


def test_instances_suggests_a_type_when_none_matches(batchgang):
    code, _, errors = batchgang("instances", "p5.48xlrge")
    assert code == 78
    assert 'Did you mean "p5.48xlarge"?' in errors
