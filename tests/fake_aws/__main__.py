"""Starts the stand-in, deploys a cluster to it, and serves until stopped."""

import argparse
import contextlib
import fcntl
import json
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from fake_aws import plugin
from fake_aws.cdk import QUIET_CDK, Cdk, CdkError
from fake_aws.settings import aws_variables

_CONFIG = Path(__file__).with_name("cluster.toml")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main():
    parser = argparse.ArgumentParser(prog="python -m fake_aws", description=__doc__)
    parser.add_argument("--folder", type=Path, default=".fake-aws", help="for env.json and env.sh")
    parser.add_argument("--empty", action="store_true", help="do not bootstrap or deploy")
    parser.add_argument("--owner", type=int, metavar="PID", help="stop when this process ends")
    options = parser.parse_args()
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    if options.owner:
        threading.Thread(target=_stop_after, args=[options.owner], daemon=True).start()
    try:
        with _state_folder(options.folder.resolve()) as folder:
            _serve(folder, options.empty)
    except CdkError as error:
        sys.exit(str(error))


def _stop(*_):
    for number in _STOP_SIGNALS:  # a second signal must not cut the clean-up short
        signal.signal(number, lambda *_: None)
    sys.exit(0)


def _stop_after(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        owner = psutil.Process(pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


@contextlib.contextmanager
def _state_folder(folder):
    def forget_variables():
        for name in ("env.json", "env.sh"):
            (folder / name).unlink(missing_ok=True)

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"A stand-in is using {folder}. Stop it, or choose another --folder.")
        forget_variables()
        try:
            yield folder
        finally:
            forget_variables()


def _serve(folder, empty):
    # moto takes seconds to load, so the stale variables go first.
    from fake_aws.iam.rights import DEPLOYER_KEY
    from fake_aws.server import Server

    with Server() as server:
        variables = {**aws_variables(server.endpoint, DEPLOYER_KEY), **QUIET_CDK}
        if not empty:
            variables["BATCHGANG_CONFIG"] = str(shutil.copy(_CONFIG, folder / "batchgang.toml"))
            print(f"Deploying to {server.endpoint} with the CDK CLI.", flush=True)
            _deploy(variables)
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        programs = shlex.quote(str(plugin.install(folder.resolve() / "bin")))
        exports.append(f'export PATH={programs}:"$PATH"\n')
        (folder / "env.sh").write_text("unset AWS_PROFILE AWS_SESSION_TOKEN\n" + "".join(exports))
        (folder / "env.new").write_text(json.dumps(variables, indent=2) + "\n")
        (folder / "env.new").replace(folder / "env.json")
        print(f"Ready. In another shell: . {shlex.quote(str(folder / 'env.sh'))}", flush=True)
        while True:
            time.sleep(0.5)  # not `pause`: a signal that another thread takes would not end it


def _deploy(variables):
    with tempfile.TemporaryDirectory(prefix="fake-aws-cdk-") as home:
        cdk = Cdk(Path(home), variables)
        cdk.bootstrap()
        cdk.deploy("--app", shlex.join([sys.executable, "-m", "batchgang_infra.app"]))


main()
