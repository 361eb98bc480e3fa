"""All that is kept per access key, so that tests can share one server."""

import shutil
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fake_aws.iam.rights import DEPLOYER_KEY, Rights
from fake_aws.settings import Plan

_KEPT_BODY_BYTES = 128 * 1024


@dataclass
class Fault:
    action: str
    how: str
    nodes: bool
    times: int | None
    skip: int
    every: int
    seen: int = 0

    def strikes(self):
        """Counts one more matching call."""
        strikes_so_far, remainder = divmod(self.seen - self.skip, self.every)
        self.seen += 1
        spent = self.times is not None and strikes_so_far >= self.times
        return strikes_so_far >= 0 and not remainder and not spent


class Tenant:
    def __init__(self, key, folder, server):
        self.key = key
        self.folder = folder
        self.shared = folder / "shared"
        self.server = server
        self.plan = Plan(events=key == DEPLOYER_KEY)
        self.mail = []
        self.rights = Rights(key)
        self.jobs = {}
        self.definitions = []
        self.streams = {}  # by (group, name)
        self.changes = defaultdict(dict)  # to queues and compute environments, by ARN
        self.quotas = {}
        self.faults = []
        self.replies = {}  # by (action, whether for nodes)
        self.requests = []
        self._lock = threading.Lock()

    def admit(self, action, from_node, path, body):
        """Records a call; returns how it is to fail, if it is."""
        text = body[:_KEPT_BODY_BYTES].decode(errors="replace")
        with self._lock:
            self.requests.append(
                {
                    "action": action,
                    "nodes": from_node,
                    "time": time.time(),
                    "path": path,
                    "body": text,
                }
            )
            struck = [
                fault.how
                for fault in self.faults
                if fault.nodes == from_node
                and fnmatchcase(action, fault.action)
                and fault.strikes()
            ]
        return struck[0] if struck else None

    def close(self):
        jobs = list(self.jobs.values())
        for job in jobs:
            job.abandon()
        for job in jobs:
            job.thread.join()
        shutil.rmtree(self.folder, ignore_errors=True)
