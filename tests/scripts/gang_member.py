"""Joins the group and says what it finds. Usage: gang_member.py NAME [crashes|hangs]"""

import os
import sys
import time

import torch
import torch.distributed as dist

NAME, STORY = [*sys.argv[1:], ""][:2]
if "RANK" not in os.environ:
    sys.exit("no rank")
dist.init_process_group("gloo")
if STORY and dist.get_rank() == 1:
    dist.barrier()
    if STORY == "crashes":
        raise ValueError(f"{NAME} went wrong")
    time.sleep(600)  # the stuck line
elif STORY:
    dist.barrier()
ranks = torch.ones(1)
dist.all_reduce(ranks)
print(f"{NAME}: rank {dist.get_rank()} of {ranks.item():.0f} at {os.environ['MASTER_PORT']}")
dist.destroy_process_group()
