"""What the released version stored opens whole today. released/README.md says how it was made."""

import json
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchgang.aws.cluster import read_cluster
from batchgang.client import Report
from batchgang.reports.files import read_report
from batchgang.reports.page import render_page
from batchgang.reports.text import show_report
from batchgang.watch.jobs.fetch import parse_report
from batchgang_infra.config.load import load_config
from batchgang_runtime.model.job_file import JobFile

RELEASED = Path(__file__).parent / "released"
REPORTS = ["success", "bench", "failure", "failed-check", "hang"]


def stored(name):
    return json.loads((RELEASED / name).read_text())


def only_what_is_in(old, new):
    """Returns `new` without the keys that it adds to `old`, so that the two can be compared."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_what_is_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        return list(map(only_what_is_in, old, new))
    return new


def assert_kept(old, new):
    assert only_what_is_in(old, new) == old


@pytest.mark.parametrize("name", ["starter", "own-network", "lustre"])
def test_a_config_means_the_same(name):
    """The defaults count too: a changed one would alter a cluster at its next deploy."""
    project = load_config(RELEASED / f"config-{name}.toml")
    loaded = {
        "config": project.config.model_dump(mode="json"),
        "user_data": dict(project.user_data),
        "requirements": dict(project.requirements),
    }
    assert_kept(stored(f"config-{name}.loaded.json"), loaded)


@pytest.mark.parametrize("name", REPORTS)
@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda file: Report.from_json(file.read_text()), id="in Python"),
        pytest.param(read_report, id="from a file"),
        pytest.param(lambda file: parse_report(file.read_bytes()), id="from S3"),
    ],
)
def test_a_report_keeps_every_value_when_read_and_written_again(name, read):
    old = stored(f"report-{name}.json")
    report = read(RELEASED / f"report-{name}.json")
    assert_kept(old, {"version": 1, **asdict(report), **asdict(report.verdict)})
    assert_kept(old, json.loads(report.to_json()))
    assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_can_be_shown(name, capsys):
    report = read_report(RELEASED / f"report-{name}.json")
    show_report(report, as_json=False)
    assert stored(f"report-{name}.json")["summary"] in capsys.readouterr().out
    assert report.job_id in render_page(report, None)


def test_a_job_file_keeps_every_value_when_read_and_written_again():
    job = JobFile.from_json((RELEASED / "job.json").read_bytes())
    assert_kept(stored("job.json"), {"version": 1, **asdict(job)})
    assert_kept(stored("job.json"), json.loads(job.to_json()))


def test_a_deployed_cluster_is_found_with_every_value():
    parameters = stored("ssm.json")

    def get_parameters(Names):
        found = [name for name in Names if name in parameters]
        return {"Parameters": [{"Name": name, "Value": parameters[name]} for name in found]}

    def described(path):
        return json.loads(parameters[f"/batchgang/fake/{path}"])

    aws = SimpleNamespace(region="us-east-1", ssm=SimpleNamespace(get_parameters=get_parameters))
    cluster = read_cluster(aws, "fake")
    loaded = {"version": 1, **vars(cluster), "fleets": list(cluster.fleets)}
    assert_kept(described("cluster"), loaded)
    for name, fleet in cluster.fleets.items():
        assert_kept(described(f"fleets/{name}"), {"version": 1, **asdict(fleet)})
