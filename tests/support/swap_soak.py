"""One seeded random job of real nodes that loses as many as it can afford, and must succeed."""

import random
import signal
import time
from dataclasses import dataclass

from support.gang import NO_CHECK, exit_codes, python, wait_until

SIGNALS = {"killed": signal.SIGKILL, "terminated": signal.SIGTERM, "frozen": signal.SIGSTOP}
# A rank writes a line for each step. Its GPU fails when a file says so.
RANK = """
node, start = os.environ["AWS_BATCH_JOB_NODE_INDEX"], os.environ["TORCHELASTIC_RESTART_COUNT"]
step = lambda: os.path.exists("end")
if "torch" in sys.argv:
    import atexit, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    def step():
        dist.all_reduce(ends := torch.tensor(float(os.path.exists("end"))))
        return ends.item()
with open("steps", "a", buffering=1) as steps:
    while not step():
        steps.write(f"{start} {node} {os.environ['RANK']} {os.environ['WORLD_SIZE']}\\n")
        if os.path.exists(f"gpu-{node}"):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        time.sleep(0.05)
"""


@dataclass(frozen=True)
class Job:
    wanted: int
    spares: int
    least: int
    main: int
    blows: list  # each a node, a kind, and the seconds since the one before
    real_torch: bool


def draw(seed):
    chance = random.Random(seed)
    real_torch = seed % 3 == 2
    wanted, spares = chance.randint(2, 3 if real_torch else 4), chance.randint(1, 2)
    least = chance.choice([wanted, wanted - 1])
    nodes = range(wanted + spares)
    main = chance.choice(nodes)
    blows = [
        (
            node,
            "loses a GPU" if node == main else chance.choice([*SIGNALS, "killed", "loses a GPU"]),
            chance.choice([0, 0, 0.1, 0.5, 1, 2, 4]),
        )
        for node in chance.sample(nodes, chance.randint(1, len(nodes) - least))
    ]
    if sum(kind == "frozen" for _, kind, _ in blows) > 1 and len(blows) == len(nodes) - 1:
        blows.pop()  # or the main node could not tell their silence from its own isolation
    return Job(wanted, spares, least, main, blows, real_torch)


def play(job, gang):
    """Returns what it took. Fails on any end but a success that one whole gang has earned."""
    options = [
        f"--spares={job.spares}",
        f"--min-nodes={job.least}",
        "--node-timeout=6",
        "--grace=2",
    ]
    options += ["--check=warn"] if job.real_torch else NO_CHECK
    command = python(RANK, *["torch"] * job.real_torch)
    runs = gang.nodes(job.wanted + job.spares, command, *options, main=job.main)
    main, struck = runs[job.main], {node for node, _, _ in job.blows}

    def story():
        return f"{job}\n{main.output}"

    def steps():
        file = gang.folder / "steps"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def is_sound():
        assert main.process.poll() is None, story()
        lines = steps()
        last = {tuple(each[1:]) for each in lines if each[0] == lines[-1][0]}
        return last and all(size == len(last) and node not in struck for node, _, size in last)

    wait_until(steps, story)
    for node, kind, after_s in job.blows:
        time.sleep(after_s)
        runs[node].signal(SIGNALS[kind]) if kind in SIGNALS else (
            gang.folder / f"gpu-{node}"
        ).touch()
    wait_until(is_sound, story)
    (gang.folder / "end").touch()
    assert main.wait() == 0, story()
    for run in runs:
        run.signal(signal.SIGCONT)
    codes = exit_codes(runs)
    wait_until(lambda: not gang.processes(), "every process ending")

    starts = [start for start, *_ in steps()]
    assert starts == sorted(starts), f"two gangs ran at once: {story()}"
    report = gang.report
    assert {node for each in report["recoveries"] for node in each["left"]} <= struck, story()
    assert all(code == 0 for node, code in enumerate(codes) if node not in struck), story()
    assert job.least <= len(report["gang"]) and struck.isdisjoint(report["gang"]), story()
    return f"succeeded after {len(report['recoveries'])}"
