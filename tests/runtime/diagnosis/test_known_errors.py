import re
from pathlib import Path

import pytest

from batchgang_runtime.diagnosis.exits.known_errors import KNOWN_ERRORS, recognise
from batchgang_runtime.system.memory import oom_kills
from support.fake_gpus import (
    BANNER,
    NO_CUDA,
    NO_GIN,
    NO_NETWORK,
    OLD_REMOTE,
    failed_request,
    logged,
)

PAGE = (Path(__file__).parents[3] / "docs/errors.md").read_text()
SECTIONS = {
    cause.lower(): (texts.splitlines(), " ".join(fix.split()))
    for cause, texts, fix in re.findall(
        r"## ([^\n]*)\n\n```text\n(.*?)\n```\n(.*?)(?=\n##|\Z)", PAGE, re.S
    )
}
NCCL_ERROR = "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error"


def test_the_page_has_a_section_for_each_row_and_no_other():
    assert list(SECTIONS) == [row.cause.lower() for row in KNOWN_ERRORS.values()]


@pytest.mark.parametrize("key", KNOWN_ERRORS)
def test_the_pages_texts_get_the_pages_fix(key):
    texts, fix = SECTIONS[KNOWN_ERRORS[key].cause.lower()]
    assert fix == KNOWN_ERRORS[key].fix
    assert {recognise(text, "") for text in texts} == {key}


@pytest.mark.parametrize(
    ("error", "log", "key"),
    [
        (NCCL_ERROR, "NCCL WARN NET/OFI Libfabric error: Cannot allocate memory", "efa-memlock"),
        (NCCL_ERROR, "NCCL WARN Duplicate GPU detected", "duplicate-gpu"),
        (NCCL_ERROR, "NCCL INFO NET/Plugin: Could not find: libnccl-net.so", ""),
        (NCCL_ERROR, "retrying after CUDA out of memory", ""),
        (f"{NCCL_ERROR}\nFailed to initialize any NET plugin", "fi_getinfo: -61", "efa-no-device"),
        (NCCL_ERROR, "NCCL WARN NET/OFI aws-ofi-nccl initialization failed", ""),
        (f"{NCCL_ERROR}\n{NO_NETWORK}", logged(NO_CUDA, NO_GIN), "efa-plugin-start"),
        (NCCL_ERROR, failed_request(OLD_REMOTE + BANNER), "efa-unanswered"),
        ("KeyError: 'label'", "NCCL WARN Unresponsive receiver", ""),
        ("OSError: [Errno 28] No space left on device", "", ""),
        ("    except FileNotFoundError: raise Bad\nBad", "", ""),
        ("ModuleNotFoundError: No module named 'apex'\n"
         "During handling of the above exception, another exception occurred:\nKeyError", "", ""),
    ],
)  # fmt: skip
def test_advice_follows_the_error_and_not_what_was_merely_logged(error, log, key):
    assert recognise(error, log) == key


@pytest.mark.parametrize(
    ("groups", "file", "kills"),
    [
        ("0::/", "memory.events", 3),
        ("0::/ecs/task", "ecs/task/memory.events", 3),
        ("4:memory:/ecs/task\n0::/", "memory/memory.oom_control", 3),
        ("0::/", "elsewhere", 0),
    ],
)
def test_kills_are_counted_in_either_kind_of_control_group(tmp_path, groups, file, kills):
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("oom_kill_disable 0\noom 9\noom_kill 3\n")
    assert oom_kills(tmp_path / "cgroup", tmp_path) == kills
