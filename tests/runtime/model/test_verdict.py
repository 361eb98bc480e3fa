import re
from pathlib import Path

from batchgang_runtime.model.verdict import Cause


def test_the_manual_lists_every_cause_and_no_other():
    page = (Path(__file__).parents[3] / "docs/jobs.md").read_text()
    rows = re.findall(r"(?m)^\| (`.*?) \|", page.partition("### Causes")[2].partition("\n## ")[0])
    assert set(re.findall(r"\w+", " ".join(rows[1:]))) == {each.value for each in Cause}
