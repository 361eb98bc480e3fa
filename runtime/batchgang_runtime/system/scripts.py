"""The code that runs in other processes. It is started by path, and never imported.

A path works in a Python that does not have batchgang, and no file in the job's working folder can
shadow it, as one could under `python -m`.
"""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]

CHECK_WORKER = str(_PACKAGE / "workers/check_worker.py")
GPU_WORKER = str(_PACKAGE / "workers/gpu_worker.py")
S3_WORKER = str(_PACKAGE / "workers/s3_worker.py")
GUARD = str(_PACKAGE / "workers/guard.py")
OVERLAY_WORKER = str(_PACKAGE / "workers/overlay.py")
SCRIPT_TOOLS = str(_PACKAGE / "in_rank/script_tools.py")
RANK_STARTUP = str(_PACKAGE / "in_rank/startup")  # goes first on a rank's PYTHONPATH
