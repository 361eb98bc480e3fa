"""What both sides of the stand-in's socket know. It imports no moto, so tests load it quickly."""

import os
from dataclasses import dataclass, field

ACCOUNT = "123456789012"
REGION = "us-east-1"
CLUSTER = "fake"
CONTROL_PATH = "/stand-in/"
# An access key with one of these endings belongs to the same tenant as the key without it.
NODE_KEY = "NODE"
TEST_KEY = "TEST"
FUNCTION_KEY = "FUNCTION"
FAULTS = ("throttle", "deny", "expire", "error", "drop_before", "drop_after")


@dataclass(frozen=True)
class Plan:
    """How a job goes. README.md explains each field."""

    simulated: bool = False
    lines: list = field(default_factory=list)
    exit_codes: list = field(default_factory=list)
    hold: str | None = None
    reason: str | None = None
    main_node: int | None = None
    late_nodes: dict = field(default_factory=dict)
    missing_nodes: list = field(default_factory=list)
    failed_pulls: list = field(default_factory=list)
    lost_while_starting: list = field(default_factory=list)
    starts_after_main: list = field(default_factory=list)
    faulty_attempts: list | None = None
    own_attempts: bool = True
    reports: bool = True
    unseen_s: float = 0
    unfiltered_s: float = 0
    log_delay_s: float = 0
    event_delay_s: float = 0
    page_size: int = 10_000
    empty_pages: int = 0
    repeated_tokens: int = 1
    task_properties: bool = False
    state_s: float = 0.05
    grace_s: float = 30
    time_scale: float = 1
    events: bool = False
    namespaces: bool = True
    node_env: dict = field(default_factory=dict)


def aws_variables(endpoint, key):
    """They lead every AWS SDK to the stand-in, and away from real credentials."""
    return {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
