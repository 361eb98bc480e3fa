import contextlib
import os
import signal

import pytest
from hypothesis import settings

from support.gang import Gang
from support.in_memory.job import Job
from support.network import Network, namespaces_work

pytest_plugins = ["fake_aws.fixtures"]

# A shell starts a background job with Ctrl-C ignored, and what the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real nodes, the stand-in for AWS, the CDK and containers are too slow for test-quick."""
    for item in items:
        if {"gang", "stand_in"} & set(item.fixturenames) or item.get_closest_marker("xdist_group"):
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def gang(tmp_path):
    """Starts real nodes, and fails the test if they leave a process behind."""
    with Gang(tmp_path) as gang:
        yield gang


@pytest.fixture
def in_memory(tmp_path):
    """Makes jobs whose nodes run in this process, with a fake clock."""
    with contextlib.ExitStack() as jobs:
        yield lambda *nodes, **settings: jobs.enter_context(Job(tmp_path, *nodes, **settings))


@pytest.fixture
def network(tmp_path):
    if not namespaces_work():
        pytest.skip("needs Linux user namespaces, iproute2 and util-linux")
    with Network(tmp_path) as network:
        yield network
