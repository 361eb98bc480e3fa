"""`local` with submit's flags, and --isolate. Real processes only where nothing else shows it."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer

from batchgang.local.flags import Rehearsal, read_rehearsal
from batchgang.local.isolation import (
    CheckpointWishes,
    IsolatedNodes,
    tidy_killed_jobs,
)
from batchgang.local.run_folder import earlier_checkpoints
from batchgang.main import app
from batchgang.submit.folder import list_folder, requirements_in_upload
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.variables import CHECKPOINT_DIR, OUTPUT_DIR
from support.gang import NO_CHECK, PRINT_ENVIRONMENT, python, wait_until


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def isolate(folder, job="job", shell=None, env=None, go_on=lambda: None, **wishes):
    nodes = IsolatedNodes(list_folder(folder), job, 2)
    return nodes, nodes.create(shell or {}, env or {}, CheckpointWishes(**wishes), print, go_on)


def test_local_knows_every_flag_of_submit():
    commands = typer.main.get_command(app).commands
    local, submit = ({o for p in commands[n].params for o in p.opts} for n in ("local", "submit"))
    assert submit - local == set()


def test_variables_are_read_as_submit_reads_them():
    flags = {"env": ["A=1", "B", "A=x=y"], "secret": ["KEY=my/key"], "fleet": "g", "retries": "0"}
    rehearsal = read_rehearsal(flags, {"B": "2", "KEY": "value"})
    assert rehearsal.env == {"A": "x=y", "B": "2", "KEY": "value"}
    assert rehearsal.notices[0].endswith("--fleet, --retries")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"env": ["UNSET"]}, "nor a variable that is set"),
        ({"env": ["AWS_BATCH_JOB_ID=1"]}, "Batch's own"),
        ({"env": ["BATCHGANG_PROCS=2"]}, "use --procs"),
        ({"secret": ["KEY=my/key"]}, "Set KEY in this shell"),
        ({"dry_run": True}, "--dry-run is only for `batchgang submit`"),
        ({"detach": True}, "--detach is only for `batchgang submit`"),
        ({"isolate": True, "no_upload": True}, "rules it out"),
        ({"resume": "a", "copy_from": "b"}, "both choose"),
    ],
)
def test_what_cannot_work_here_is_refused(flags, said):
    with pytest.raises(ConfigError) as error:
        read_rehearsal(flags, {})
    assert said in error.value.full_text


@pytest.mark.parametrize(
    ("rehearsal", "own", "environ", "said"),
    [
        (Rehearsal(resume="../.."), None, {}, "The latest that did: old."),
        (Rehearsal(resume="old"), "out", {}, "out itself is the checkpoint folder"),
        (Rehearsal(resume="old"), None, {CHECKPOINT_DIR: "x"}, "both choose"),
        (Rehearsal(copy_from="old"), None, {}, "needs --isolate"),
    ],
)
def test_a_resume_that_would_not_resume_is_refused(tmp_path, rehearsal, own, environ, said):
    write(tmp_path, {"batchgang-runs/old/checkpoints/last": ""})
    with pytest.raises(ConfigError) as error:
        earlier_checkpoints(rehearsal, own, environ, tmp_path)
    assert said in error.value.full_text


def test_a_copy_is_the_upload_with_its_modes_and_links(tmp_path):
    write(tmp_path, {"src/run.sh": "x", ".gitignore": "*.bin", "data.bin": "", ".env": ""})
    (tmp_path / "src/run.sh").chmod(0o750)
    (tmp_path / "run").symlink_to(tmp_path / "src/run.sh")
    nodes, places = isolate(tmp_path)
    for place in places:
        assert contents(place.folder) == {"src/run.sh": "x", "run": "x", ".gitignore": "*.bin"}
        assert (place.folder / "run").resolve() == place.folder / "src/run.sh"
        assert (place.folder / "run").stat().st_mode & 0o777 == 0o750
    assert [len({p.variables[n] for p in places}) for n in (OUTPUT_DIR, CHECKPOINT_DIR)] == [2, 1]
    assert nodes.absent(["src", "data.bin"]) == ["data.bin"]
    assert nodes.finish() == ["the nodes made no files in their folders"]
    assert not (tmp_path / "batchgang-runs").exists()


def test_only_what_the_job_made_stays(tmp_path):
    upload = {"same": "1", "edited": "1", "mapped": "1", "moved": "1", "sub/same": "1"}
    write(tmp_path, upload)
    nodes, (first, second) = isolate(tmp_path)
    time_ns = (first.folder / "mapped").stat().st_mtime_ns
    write(first.folder, {"edited": "2", "mapped": "2", "a/new": "3", "__pycache__/a.pyc": ""})
    os.utime(first.folder / "mapped", ns=(time_ns, time_ns))
    (first.folder / "moved").rename(first.folder / "there")
    (second.folder / "sub").rename(second.folder.parent / "output")
    (second.folder / "sub").symlink_to(tmp_path / "sub")  # tidying must not follow it
    lines = nodes.finish()
    assert contents(first.folder) == {"edited": "2", "mapped": "2", "a/new": "3", "there": "1"}
    assert lines == [
        "node 0 left 4 files in batchgang-runs/job/node-0/work: a/new, edited, mapped, ...",
        "node 1 left 1 file in batchgang-runs/job/node-1/work: sub",
        "node 1 left 1 file in batchgang-runs/job/node-1/output: same",
    ]
    assert upload.items() <= contents(tmp_path).items()


def test_checkpoints_start_as_uploaded_and_can_be_resumed_or_copied(tmp_path):
    write(tmp_path, {"out/last": "uploaded"})
    nodes, (first, second) = isolate(tmp_path, own="out")
    assert (second.folder / "out/last").read_text() == "uploaded"
    (first.folder / "out/last").write_text("trained")
    common = tmp_path / "batchgang-runs/job/checkpoints"
    with pytest.raises(ConfigError, match="still running"):
        isolate(tmp_path, "too-soon", own="out", resumed=common)
    assert nodes.finish()[-1].endswith("--resume job")

    for job, wish in (("copy", {"copied": common}), ("again", {"resumed": common})):
        nodes, places = isolate(tmp_path, job, own="out", **wish)
        assert (places[1].folder / "out/last").read_text() == "trained"
        (places[1].folder / "out/last").write_text(job)
        nodes.finish()
    assert earlier_checkpoints(Rehearsal(resume="again"), None, {}, tmp_path) == common
    assert (contents(common), contents(tmp_path / "out")) == (
        {"last": "again"},
        {"last": "uploaded"},
    )


def test_a_relative_folder_is_the_nodes_from_env_and_the_users_from_the_shell(tmp_path):
    nodes, places = isolate(tmp_path, shell={OUTPUT_DIR: "mine"}, env={CHECKPOINT_DIR: "ck"})
    assert places[1].variables[OUTPUT_DIR] == str(tmp_path / "mine/node-1")
    assert places[1].variables[CHECKPOINT_DIR] == str(places[1].folder / "ck")
    nodes.finish()


def test_copies_that_were_cut_short_are_removed(tmp_path):
    def stop_at_the_second_copy():
        if (tmp_path / "batchgang-runs/job/node-1").exists():
            raise KeyboardInterrupt

    write(tmp_path, {"train.py": "x"})
    with pytest.raises(KeyboardInterrupt):
        isolate(tmp_path, go_on=stop_at_the_second_copy)
    assert contents(tmp_path) == {"train.py": "x"}


def test_requirements_must_be_in_the_upload(tmp_path):
    write(tmp_path, {"a.txt": "", "b.txt": "", ".gitignore": "b.txt"})
    listing = list_folder(tmp_path)
    assert requirements_in_upload(str(tmp_path / "a.txt"), listing) == "a.txt"
    with pytest.raises(ConfigError, match="not in the upload"):
        requirements_in_upload("b.txt", listing)


def test_a_plain_run_imports_nothing_that_a_rehearsal_needs():
    code = "import sys, batchgang.main, batchgang.local.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"boto3", "botocore", "rich", "pathspec"} & set(loaded)


def test_env_reaches_the_ranks_and_not_batchgang(gang):
    flags = ["--env", "PYTHONHOME=/nowhere", "--env", "TMPDIR=/nowhere", "--fleet", "gpu"]
    command = ["sh", "-c", 'echo "$PYTHONHOME $TMPDIR"; ! env | grep JOB_ENV']
    run = gang.local(2, command, *NO_CHECK, *flags)
    assert run.wait() == 0
    assert run.output.count("] /nowhere /nowhere") == 2


def test_requirements_go_beside_the_users_packages(gang):
    with zipfile.ZipFile(gang.folder / "rehearsed-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rehearsed.py", "")
        info = "rehearsed-1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: rehearsed\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    write(gang.folder, {"good": "--no-index\n./rehearsed-1-py3-none-any.whl", "bad": "--nonsense"})
    command = python("import psutil, rehearsed; print('at', rehearsed.__file__)")
    elsewhere = {"PIP_TARGET": str(gang.folder / "mine")}
    run = gang.local(2, command, *NO_CHECK, "--isolate", "--requirements", "good", env=elsewhere)
    assert run.wait() == 0, run.output
    [found] = {line.split("] at ")[1] for line in run.output.splitlines() if "] at " in line}
    assert not Path(found).exists()
    assert not (gang.folder / "mine").exists()

    run = gang.local(2, PRINT_ENVIRONMENT, *NO_CHECK, "--requirements", "bad")
    assert run.wait() == 78
    assert "--nonsense" in run.verdict
    assert (gang.report["cause"], run.environments) == ("not_prepared", [])


def test_isolate_shows_a_checkpoint_that_only_node_0_has_and_checkpoints_mends_it(gang):
    saved = gang.folder / "saved"
    save = f"mkdir -p out; [ $RANK = 1 ] || {{ echo w >> out/ckpt; touch {saved}; }}"
    command = ["sh", "-c", f"{save}; until [ -e {saved} ]; do sleep 0.05; done; wc -l out/ckpt"]

    def rehearse(*flags):
        saved.unlink(missing_ok=True)
        run = gang.local(2, command, *NO_CHECK, "--isolate", *flags)
        return run.wait(), run.output

    code, output = rehearse()
    assert (code, gang.blame[2]) == (1, [(1, 1)])
    assert "node-0/work: out/ckpt" in output
    code, output = rehearse("--checkpoints", "out")
    assert (code, output.count("] 1 out/ckpt")) == (0, 2)
    code, output = rehearse("--checkpoints", "out", "--resume", gang.report["job_id"])
    assert (code, output.count("] 2 out/ckpt")) == (0, 2)
    assert not (gang.folder / "out").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_rehearsal_that_is_stopped_keeps_its_work_and_no_copies(gang, number):
    write(gang.folder, {"train.py": "x"})
    run = gang.local(2, ["sh", "-c", "echo m > model; echo up; sleep 600"], *NO_CHECK, "--isolate")
    run.wait_for("] up", 2)
    assert tidy_killed_jobs(gang.folder) == []
    run.signal(number)
    run.wait()
    wait_until(lambda: not gang.processes(), "every process ending")
    said = run.output + "\n".join(tidy_killed_jobs(gang.folder))
    assert said.count("work: model") == 2
    left = contents(gang.folder / "batchgang-runs")
    assert sorted(name.split("/", 1)[1] for name in left) == [
        "node-0/work/model",
        "node-1/work/model",
    ]


def test_the_verdict_needs_no_temporary_folder(gang):
    # Like a full disk, this leaves no way to write there, and it needs no mount.
    scratch = gang.folder / "tmp"
    scratch.mkdir()
    command = ["sh", "-c", 'rm -r "$TMPDIR" && touch "$TMPDIR" && exit 3']
    run = gang.local(1, command, *NO_CHECK, env={"TMPDIR": str(scratch)})
    assert run.wait() == 3
    assert gang.blame == ("failed", 3, [(0, 0)])
