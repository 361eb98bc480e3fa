"""The names of the environment variables and folders that several processes must agree on."""

OUTPUT_DIR = "BATCHGANG_OUTPUT_DIR"
CHECKPOINT_DIR = "BATCHGANG_CHECKPOINT_DIR"
SHARED_DIR = "BATCHGANG_SHARED_DIR"
SCRATCH_DIR = "BATCHGANG_SCRATCH_DIR"
DISK_IS_KEPT = "BATCHGANG_DISK_IS_KEPT"  # 1 where the node's own disk outlives the attempt
SHARED_PATH, SCRATCH_PATH = "/shared", "/scratch"  # where a cluster has those two
RUNS = "batchgang-runs"  # holds a folder for each job

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
CPU_ADVICE = f"To run on the CPU instead, set {VISIBLE_DEVICES} to an empty string."

PROBE_SOCKET = "BATCHGANG_PROBE_SOCKET"  # where the agent listens
PROBE_SPAWNS_RANKS = "BATCHGANG_PROBE_SPAWNS_RANKS"  # set under --per-node
PROBE_JOINED = "BATCHGANG_PROBE_JOINED"  # set by a rank as it joins: its children are mere helpers
