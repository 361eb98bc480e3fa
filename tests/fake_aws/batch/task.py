"""One node in one attempt."""

import math
import threading
import uuid

from fake_aws.logs import now_ms


class Task:
    def __init__(self, node, attempt, plan):
        self.node, self.attempt = node, attempt
        self.id = uuid.uuid4().hex
        faulty = plan.faulty_attempts is None or attempt in plan.faulty_attempts
        self.pull_fails = faulty and node in plan.failed_pulls
        self.loses_host = faulty and node in plan.lost_while_starting
        self.starts_after_main = faulty and node in plan.starts_after_main
        self.placed = not (faulty and node in plan.missing_nodes)  # whether it has a host
        late_s = plan.late_nodes.get(str(node), 0) if faulty else 0
        self.delay_s = (
            plan.state_s + late_s if self.placed and not self.starts_after_main else math.inf
        )
        self.status = "STARTING" if self.placed else "RUNNABLE"
        self.status_reason = self.reason = self.exit_code = None
        self.created_at, self.started_at, self.stopped_at = now_ms(), None, None
        self.container = self.stream = self.address = None
        self.ended = threading.Event()
        self._host_lost = False

    def begin(self, container, stream):
        self.container, self.stream, self.address = container, stream, container.address
        self.status, self.started_at = "RUNNING", now_ms()

    def fail_pull(self, image):
        self.reason = (
            "CannotPullContainerError: Error response from daemon: "
            f"manifest for {image} not found: manifest unknown"
        )
        self.end("Task failed to start")

    def lose_host(self, orderly=False):
        """An orderly shutdown stops ECS's agent first, so no exit code is reported either way."""
        self._host_lost = True
        if not self.container:
            self.end(None)
        elif orderly:
            self.container.terminate()
        else:
            self.container.vanish()

    def end(self, stop_reason):
        if self._host_lost:
            stop_reason = f"Host EC2 (instance i-{self.id[:17]}) terminated."
        elif self.container:
            self.exit_code = self.container.exit_code
        self.status = "SUCCEEDED" if self.exit_code == 0 else "FAILED"
        self.status_reason = stop_reason or "Essential container in task exited"
        self.stopped_at = now_ms()
        self.ended.set()
