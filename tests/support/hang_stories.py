"""The stories of scripts/hangs.py, with what the verdict must say of the last rank."""

import re

from support.gang import SCRIPTS

_LINES = (SCRIPTS / "hangs.py").read_text().splitlines()


def line_of(mark):
    [number] = [n for n, line in enumerate(_LINES, 1) if re.search(f"# at: {mark}($|  #)", line)]
    return f"hangs.py:{number}"


def _story(ranks, deed, wait="1 rank waits in all_reduce #4", at="step"):
    deed = re.sub(r"<(.*)>", lambda mark: line_of(mark[1]), deed)
    return ranks, f"{deed}, while {wait} at {line_of(at)}"


_IN_INIT = "1 rank waits in init_process_group", "init"

# The fewest ranks that show it, and the summary after the culprit's name.
STORIES = {
    "asleep": _story(2, "is idle at <asleep>"),
    "data loader": _story(2, "is idle in the data loader at <data loader>"),
    "suspended": _story(2, "is suspended by SIGSTOP or a debugger"),
    "gil": _story(2, "is idle and holds the GIL at <gil>"),
    "exited": _story(2, "exited 0", *_IN_INIT),
    "asleep before init": _story(2, "is idle at <asleep>", *_IN_INIT),
    "extra collective": _story(2, "called broadcast at <extra collective>"),
    "unequal batches": _story(
        2, "called barrier at <barrier>", "1 rank waits in all_reduce #9", "backward"
    ),
    "async": _story(2, "is idle at <asleep>", at="spin"),
    "recv": _story(2, "is idle at <asleep>", "1 rank waits in recv from rank 1", "recv"),
    "irecv": _story(2, "is idle at <asleep>", "1 rank waits in Work.wait", "irecv"),
    "clean-up": _story(
        2,
        f"raised ValueError: bad label at {line_of('raise')}, and the clean-up is stuck: "
        "{who} called broadcast at <clean-up>",
    ),
    "after a send": _story(2, "is idle at <asleep>", "1 rank waits in all_reduce #4"),
    "subgroup": _story(
        2, "is idle at <asleep>", "1 rank waits in all_reduce #4 of ranks 0, 1", "subgroup"
    ),
    "crossed": _story(
        3, "called all_reduce #1 of ranks 1, 2 at <crossed>", "2 ranks wait in all_reduce #4"
    ),
}


def summary_of(story, node=None):
    """By default each rank has a node of its own."""
    ranks, said = STORIES[story]
    who = f"rank {ranks - 1} (node {ranks - 1 if node is None else node})"
    return f"{who} {said.format(who=who)}"
