"""Runs examples/resume/train.py, with a mishap in the middle of each start's second save.

At the first start, rank 2 says so and waits for its host to be lost. At the second, the GPU of rank
0 fails. Usage: recovery_two_mishaps.py EXAMPLE ARGUMENT...
"""

import itertools
import os
import runpy
import sys
import time
from pathlib import Path

from torch.distributed.checkpoint import FileSystemWriter

sys.argv = sys.argv[1:]
start, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
write_data, saves = FileSystemWriter.write_data, itertools.count(1)


def write_or_fail(*arguments):
    if next(saves) == 2:
        if (start, rank) == (0, 2):
            print("ready to be lost")
            time.sleep(600)
        if (start, rank) == (1, 0):
            print("RuntimeError: CUDA error: uncorrectable ECC error encountered", file=sys.stderr)
            os._exit(1)
    return write_data(*arguments)


FileSystemWriter.write_data = write_or_fail
Path("results").mkdir(exist_ok=True)
Path(f"results/rank-{rank}.txt").write_text(f"start {start}")
if (start, rank) == (1, 0):
    Path("results/best.txt").write_text(f"start {start}")
runpy.run_path(sys.argv[0], run_name="__main__")
