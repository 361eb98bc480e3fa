"""The names by which a deployed cluster is found. Changing one strands what users have deployed."""

from dataclasses import dataclass

from batchgang_runtime.model import variables

DESCRIPTION_VERSION = 1
UNKNOWN_FEATURES = "unknown"  # in a fleet's description, for an image that we did not build
CLUSTER_VARIABLE = "BATCHGANG_CLUSTER"
CLUSTER_TAG = "batchgang:cluster"
FLEET_TAG = "batchgang:fleet"
TAG_TEXT = r"[\w .:/=+@-]"  # a character that AWS allows in a tag
CODE_PREFIX = "code/"
JOBS_PREFIX = "jobs/"
NOTICES_PREFIX = f"{JOBS_PREFIX}notices/"
TOPICS_VARIABLE = "BATCHGANG_TOPICS"  # of the notifier: ARNs, with spaces between
SHARED_PATH = variables.SHARED_PATH
SCRATCH_PATH = variables.SCRATCH_PATH
PORT_DOCUMENT = "AWS-StartPortForwardingSession"  # Systems Manager's own
HOST_SYS_PATH = "/host/sys"
RETIRE_PATH = "/run/batchgang-retire"  # on a host and in its containers alike


@dataclass(frozen=True)
class Names:
    cluster: str

    def stack(self, part: str) -> str:
        return f"batchgang-{self.cluster}-{part}"

    def parameter(self, path: str) -> str:
        return f"/batchgang/{self.cluster}/{path}"

    def fleet(self, fleet: str) -> str:
        """Its queue and job definition. No cluster's name holds `_`, so `*` stays within one."""
        return f"batchgang_{self.cluster}_{fleet}"

    def own_job_definition(self, suffix: str) -> str:
        """One that a submitter may register, apart from the fleets' so as never to replace one."""
        return f"batchgang-image_{self.cluster}_{suffix}"

    @property
    def repository(self) -> str:
        return f"batchgang/{self.cluster}"
