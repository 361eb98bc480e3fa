"""The flags of sbatch and srun: which are honoured, which mean nothing here. No I/O."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten

SBATCH, SRUN = "sbatch", "srun"

_HONOURED = {
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "nodelist"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpu-bind"),
    *("time", "job-name", "chdir", "export"),
}
# A node is the job's alone, the fleet says what it is, and all output goes to the job's log.
_SWITCHES = {
    *("exclusive", "overlap", "exact", "whole", "oversubscribe", "overcommit", "contiguous"),
    *("requeue", "no-requeue", "kill-on-bad-exit", "no-kill"),
    *("label", "unbuffered", "verbose", "quiet", "parsable", "preserve-env", "get-user-env"),
    *("spread-job", "use-min-nodes", "propagate", "nice", "immediate", "disable-status"),
}
_IGNORED = _SWITCHES | {
    *("account", "partition", "qos", "constraint", "reservation", "clusters", "exclude", "comment"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "cpus-per-gpu", "mincpus", "tmp", "licenses", "wckey"),
    *("output", "error", "open-mode", "mail-type", "mail-user", "signal", "time-min", "priority"),
    *("hint", "cpu-bind", "mem-bind", "accel-bind", "gres-flags", "distribution", "switches"),
    *("threads-per-core", "cores-per-socket", "sockets-per-node", "ntasks-per-socket", "network"),
    *("ntasks-per-core", "mpi", "wait", "wait-all-nodes", "jobid", "auto-resume", "cpu-freq"),
}
# These mean nothing to a whole job, or to one step, though the other can honour them.
_IGNORED_BY = {SBATCH: {"nodelist"}, SRUN: {"time", "job-name"}}
_INSTEAD = {
    "array": "Submit one job for each index.",
    "dependency": "Submit this job once the other has ended.",
    "begin": "Submit the job when it should start.",
    "pty": "Use `batchgang shell` for a terminal.",
    "wrap": "Give the command itself, after --.",
    "container": "The whole job runs in one image: remove the container's flags, and use --image.",
}
_LETTERS = dict(
    zip(
        "NncGwtJDApqCMxoemWadbrslKuvQEOk",
        [
            *("nodes", "ntasks", "cpus-per-task", "gpus", "nodelist", "time", "job-name", "chdir"),
            *("account", "partition", "qos", "constraint", "clusters", "exclude", "output"),
            *("error", "distribution", "wait", "array", "dependency", "begin", "relative"),
            *("oversubscribe", "label", "kill-on-bad-exit", "unbuffered", "verbose", "quiet"),
            *("preserve-env", "overcommit", "no-kill"),
        ],
        strict=True,
    )
)
_OTHER_SPELLINGS = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "workdir": "chdir"}
_REFUSED_SWITCHES = {"pty", "multi-prog", "test-only", "x11", "hold", "no-container-mount-home"}
_DIRECTIVE = re.compile(r"#SBATCH\s(.*)")
_UNLIMITED = ("0", "infinite", "unlimited")


@dataclass(frozen=True)
class SlurmFlag:
    name: str  # the long one
    value: str
    typed: str

    @property
    def number(self) -> int:
        """Of `4`, `gpu:a100:4` and `2-4`, the last; `gpu` alone is one."""
        if self.name == "gres":
            gpus = [each for each in self.value.split(",") if re.match(r"(gres/)?gpu\b", each)]
            counts = (each.rpartition(":")[2] for each in gpus)
            return sum(int(each) if each.isdecimal() else 1 for each in counts)
        if found := re.fullmatch(r"(?:[\w-]+:|[0-9]+-)?([0-9]{1,6})", self.value):
            return int(found[1])
        raise ConfigError(f"{self.typed} is not a whole number")


Flags = dict[str, SlurmFlag]


def split_flags(words: Sequence[str]) -> tuple[list[SlurmFlag], Sequence[str]]:
    """The flags, and the command after them."""
    flags: list[SlurmFlag] = []
    at = 0
    while at < len(words) and words[at].startswith("-"):
        if words[at] == "--":
            return flags, words[at + 1 :]
        spelling, has_value, value = words[at].partition("=")
        name = spelling[2:].replace("_", "-")
        if not spelling.startswith("--"):
            name, value = _LETTERS.get(spelling[1:2], spelling[1:2]), words[at][2:].lstrip("=")
            has_value = value
        name = _in_full(name)
        takes_next = not has_value and name not in _SWITCHES | _REFUSED_SWITCHES
        typed = words[at : at + 1 + takes_next]
        value = "".join(typed[1:]) if takes_next else value
        flags.append(SlurmFlag(name, value, shorten(" ".join(typed), 120)))
        at += len(typed)
    return flags, words[at:]


def directives_in(text: str) -> list[SlurmFlag]:
    """As sbatch reads them: only before the first command. Raises ConfigError."""
    flags = []
    for line in map(str.rstrip, text.splitlines()):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if found := _DIRECTIVE.match(line):
            try:
                own, rest = split_flags(shlex.split(found[1], comments=True))
            except ValueError:
                own, rest = [], [found[1]]
            if rest:
                advice = (
                    "Write each as --name=value. Slurm's jobs of several parts are not supported."
                )
                raise ConfigError(f"#SBATCH {shorten(found[1].strip(), 120)} is no flag", advice)
            flags += own
    return flags


def sort_out(flags: Iterable[SlurmFlag], program: str) -> tuple[Flags, list[str]]:
    """Those that are honoured, and the names of those that mean nothing. Raises ConfigError."""
    honoured, ignored = {}, []
    for each in flags:
        if each.name in _IGNORED | _IGNORED_BY[program]:
            ignored.append(f"--{each.name}")
        elif each.name in _HONOURED:
            honoured[each.name] = each
        else:
            kind = "container" if "container" in each.name else each.name
            where = "#SBATCH" if program == SBATCH else program
            raise ConfigError(
                f"batchgang cannot honour {where} {each.typed}", _INSTEAD.get(kind, "Remove it.")
            )
    return honoured, list(dict.fromkeys(ignored))


def seconds_of(time: SlurmFlag) -> int | None:
    """Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. None is no limit. Raises ConfigError."""
    if time.value.lower() in _UNLIMITED:
        return None
    if not re.fullmatch(r"([0-9]{1,4}-)?[0-9]{1,7}(:[0-9]{1,4}){0,2}", time.value):
        raise ConfigError(f"{time.typed} is not a time like 30, 12:00:00 or 2-00:00:00")
    days, _, rest = time.value.rpartition("-")
    parts = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False)) or None


def _in_full(name: str) -> str:
    """Slurm takes any start of a name that fits no other."""
    known = _HONOURED | _IGNORED | _INSTEAD.keys()
    meant = [each for each in known if each.startswith(name)] if len(name) > 2 else []
    return _OTHER_SPELLINGS.get(name) or (
        meant[0] if len(meant) == 1 and name not in known else name
    )
