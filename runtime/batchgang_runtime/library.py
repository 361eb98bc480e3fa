"""`launch()`: one node of a job as a function call, for a Metaflow step or any other program.

The node is a process of its own. It takes over signals and reaps every child, which would ruin
the caller.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from batchgang_runtime.model.batch import from_metaflow
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import OPTIONS, read_value
from batchgang_runtime.model.phrases import describe_exit
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, Outcome, bad_node, render
from batchgang_runtime.system.processes.signals import signals_held

__all__ = ["ConfigError", "JobFailedError", "launch"]

_START_NODE = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from batchgang_runtime.library import serve_caller; serve_caller()"
)


class JobFailedError(Exception):
    """The job had any outcome but `succeeded`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)  # so that it can be pickled, as Metaflow's @catch does
        self.report = report

    def __str__(self) -> str:
        return render(self.report.verdict)


def launch(
    argv: Sequence[str | os.PathLike[str]],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    **options: object,
) -> Report:
    """Runs this node's part of a job, and returns the report once the whole job has succeeded.

    Call it on every node. `options` are the job options, as in `procs=2, check="warn"`; `env` adds
    to this process's variables. Raises JobFailedError, or ConfigError for bad arguments.
    """
    command = _words(argv)
    environ = {**os.environ, **(env or {}), **_option_variables(options)}
    environ |= from_metaflow(environ)
    with tempfile.TemporaryDirectory(prefix="batchgang-") as scratch:
        file = Path(scratch, "report.json")
        code = _run_node([f"--report={file}", "--", *command], environ, cwd)
        if not file.exists():
            summary = f"batchgang-node {describe_exit(code)}"
            raise JobFailedError(Report(bad_node(Cause.NODE_LOST, summary, [], "")))
        report = Report.from_json(file.read_text(encoding="utf-8"))
    if report.verdict.outcome is not Outcome.SUCCEEDED:
        raise JobFailedError(report)
    return report


def serve_caller() -> NoReturn:
    """The node's process. Its standard input ends when the caller dies."""
    from batchgang_runtime.node import run_node

    def stop_when_orphaned() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    sys.exit(run_node(sys.argv[1:], os.environ, has_caller=True))


def _words(argv: Sequence[str | os.PathLike[str]]) -> list[str]:
    advice = "Give a list of words, like ['python', 'train.py', '--epochs', '3']."
    if isinstance(argv, str | os.PathLike) or not argv:
        raise ConfigError(f"the command is {argv!r}", advice)
    for word in argv:
        if not isinstance(word, str | os.PathLike):
            raise ConfigError(f"the command holds {word!r}, which is not text", advice)
    return [os.fspath(word) for word in argv]


def _option_variables(options: Mapping[str, object]) -> dict[str, str]:
    known = {each.name: each for each in OPTIONS if each.name != "report"}  # it is returned
    variables = {}
    for name, value in options.items():
        if name not in known:
            raise ConfigError(f"launch() has no option {name!r}", f"It has {', '.join(known)}.")
        if value is not None:
            texts = known[name].texts_of(value)
            for text in texts:
                read_value(name, text, known[name].parse)
            variables[known[name].variable] = "\n".join(texts)
    return variables


def _run_node(
    arguments: Sequence[str], environ: Mapping[str, str], cwd: str | os.PathLike[str] | None
) -> int:
    for stream in (sys.stdout, sys.stderr):  # or the caller's earlier lines come after the job's
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # -I keeps the user's own random.py or queue.py from shadowing Python's.
    argv = [sys.executable, "-I", "-c", _START_NODE, str(Path(__file__).parents[1]), *arguments]
    try:
        with signals_held():
            node = subprocess.Popen(
                argv, env=environ, cwd=cwd, stdin=subprocess.PIPE, start_new_session=True
            )
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot start the node: {error}", "Check argv, env and cwd.") from None
    with node:
        return _wait(node)


def _wait(node: "subprocess.Popen[bytes]") -> int:
    """Whatever interrupts the caller stops the job first. A second Ctrl-C skips the grace."""
    try:
        return node.wait()
    except BaseException as interruption:
        by_user = isinstance(interruption, KeyboardInterrupt)
        node.send_signal(signal.SIGINT if by_user else signal.SIGTERM)
        _wait(node)
        raise
