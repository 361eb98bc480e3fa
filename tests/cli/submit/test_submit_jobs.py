"""Submitted jobs that really run: from the command, through the runtime, to the outputs."""

import json
import signal
import zipfile
from contextlib import suppress

from support.fake_gpus import LOADED, NO_CUDA, NO_NETWORK, NO_TORCH, logged
from support.gang import NO_CHECK, python, wait_until

TOKEN = "0f3c9b7e51d24a68"  # the same in every test, as they share the secret that holds it
SAVE = "open(os.environ['BATCHGANG_OUTPUT_DIR'] + '/last.txt', 'w').write(os.environ['RANK'])\n"


def submit(aws, *words):
    return aws.run("submit", "--fleet", "cpu", *words)


def downloaded(aws, name):
    """The content of every output with a name like this."""
    target = aws.folder.with_name("downloaded")
    done = aws.run("download", "--to", target)
    assert done.returncode == 0, done.stderr
    return sorted(path.read_bytes() for path in target.rglob(name))


def store_secret(aws, name, value):
    """Its name must be among the cluster's [access] secrets, so an earlier run may have made it."""
    secrets = aws.client("secretsmanager")
    with suppress(secrets.exceptions.ResourceExistsException):
        secrets.create_secret(Name=name, SecretString="none yet")
    secrets.put_secret_value(SecretId=name, SecretString=value)


def test_training_on_three_nodes_from_init_to_download(aws):
    assert aws.run("init").returncode == 0
    done = submit(aws, "--nodes", 3, "--report", "../report.json", "--", "python", "train.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 nodes of c6i.xlarge, no GPUs, TCP, $0.51 per hour" in done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if " loss " in line]
    assert len(losses) == 5 and losses[-1] < losses[0] / 10
    assert "[verdict] SUCCEEDED" in done.stderr and "node-hours" in done.stderr
    report = json.loads(aws.folder.with_name("report.json").read_text())
    assert (report["outcome"], report["world_size"]) == ("succeeded", 3)
    assert report["check"]["backend"] == "gloo"
    (model,) = downloaded(aws, "model.pt")
    assert model.startswith(b"PK")


def test_a_failed_checks_logs_are_downloaded(aws):
    log = logged(LOADED, NO_CUDA, NO_NETWORK)
    (aws.folder / "sitecustomize.py").write_text(
        f"import os, sys\nif sys.argv[0].endswith('check_worker.py'):\n    exec({NO_TORCH!r})\n"
        "    from batchgang_runtime.workers.check import device\n"
        "    def fail(*_):\n"
        f"        print({log!r}, end='', file=open(os.environ['NCCL_DEBUG_FILE'], 'w', 1))\n"
        "        raise RuntimeError('invalid usage')\n"
        "    device.open_device = fail\n"
    )
    done = submit(aws, "--nodes", 2, "--env=PYTHONPATH=.", "--", "true")
    assert done.returncode == 78, done.stdout + done.stderr
    assert NO_CUDA in done.stderr and "batchgang-check/" in done.stderr
    assert set(downloaded(aws, "*.nccl.log")) == {log.encode()}
    kept = aws.folder.with_name("downloaded").rglob("batchgang-check/*/*.nccl.log")
    assert {each.parent.name for each in kept} == {"node-0", "node-1"}


def test_a_secret_that_a_rank_quotes_stays_out_of_the_report_and_the_mail(aws):
    aws.plan(events=True)
    store_secret(aws, "fake/token", TOKEN)
    code = "import os; raise ValueError('bad header ' + os.environ['TOKEN'])"
    flags = "--secret=TOKEN=fake/token", "--restarts=1"
    assert submit(aws, *NO_CHECK, *flags, "--", "python", "-c", code).returncode == 1
    [job] = aws.jobs()
    report, [mail] = aws.run("report", job, "--json").stdout, aws.mail(after=job)
    assert "bad header ${TOKEN}" in json.loads(report)["recoveries"][0]["why"]
    assert "bad header ${TOKEN}" in mail["text"] and TOKEN not in report + mail["text"]


def test_a_launch_line_is_logged_without_the_secret_in_it(aws):
    store_secret(aws, "fake/token", TOKEN)
    (aws.folder / "torchrun").write_text("#!/usr/bin/env python\n")
    (aws.folder / "torchrun").chmod(0o755)
    script = "sh", "-c", './torchrun t.py --token "$TOKEN"'
    done = submit(aws, "--nodes", 1, *NO_CHECK, "--secret=TOKEN=fake/token", "--", *script)
    log = "\n".join(aws.lines(aws.jobs()[0], 0))
    assert done.returncode == 0 and "t.py --token ${TOKEN}" in log and TOKEN not in log, log


def test_the_command_its_variables_and_its_folder_arrive_intact(aws):
    odd = ["", "Ref::x", "'\"`$(id)` \\", "a\nb\r", "naïve 数据 🙂", "--", "--help", "x" * 50_000]
    odd.append("\udcff")  # a byte that is not UTF-8
    secret_id, value = "fake/token", TOKEN
    store_secret(aws, secret_id, value)
    store_secret(aws, "fake/keys", keys := json.dumps({"WHOLE": value}))
    (aws.folder / "bin").mkdir()
    (aws.folder / "bin/show.py").write_text(
        "#!/usr/bin/env python\n"
        "import json, os, sys\n"
        "seen = [sys.argv[1:], dict(os.environ), sorted(os.listdir())]\n"
        "json.dump(seen, open(os.environ['BATCHGANG_OUTPUT_DIR'] + '/seen.json', 'w'))\n"
        "print('hello from', os.environ['RANK'])\n"
    )
    (aws.folder / "bin/show.py").chmod(0o755)
    (aws.folder / "show").symlink_to("bin/show.py")
    (aws.folder / ".env").write_text(f"TOKEN={value}")
    flags = [f"--env=V{n}={text}" for n, text in enumerate(odd)] + [f"--secret=TOKEN={secret_id}"]
    flags += ["--secret=WHOLE=fake/keys", "--secret=PART=fake/keys:WHOLE::"]
    done = submit(aws, "--nodes", 2, *NO_CHECK, *flags, "--", "./show", *odd)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"[rank {rank}] hello from {rank}" in done.stdout for rank in (0, 1))
    seen = list(map(json.loads, downloaded(aws, "seen*")))
    assert len(seen) == 2
    for arguments, environ, files in seen:
        assert arguments == odd == [environ[f"V{n}"] for n in range(len(odd))]
        assert (environ["TOKEN"], files) == (value, ["bin", "show"])
        assert (environ["WHOLE"], environ["PART"]) == (keys, value)
    assert "--secret WHOLE=fake/keys:WHOLE::" in done.stdout + done.stderr
    job = aws.jobs()[0]
    said = [done.stdout, done.stderr, aws.requests(), aws.describe(job), aws.describe(job, 1)]
    assert value not in str([*said, aws.lines(job, 0), aws.lines(job, 1)])
    assert not aws.calls("secretsmanager:*")


def test_requirements_are_installed_before_the_command(aws):
    with zipfile.ZipFile(aws.folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    (aws.folder / "needs.txt").write_text("--no-index\n./tiny-1-py3-none-any.whl\n")
    command = ["python", "-c", "import tiny; print(tiny.ANSWER)"]
    done = submit(aws, "--requirements", "needs.txt", *NO_CHECK, "--", *command)
    assert done.returncode == 0 and "[rank 0] 42" in done.stdout, done.stdout + done.stderr


def test_a_failure_gives_its_exit_code_and_every_nodes_outputs(aws):
    code = SAVE + (
        f"open('{aws.shared}/' + os.environ['RANK'], 'w')\n"
        f"while os.environ['RANK'] == '0' or not os.path.exists('{aws.shared}/0'):\n"
        "    time.sleep(0.05)\n"
        "sys.exit(7)"
    )
    done = submit(aws, "--nodes", 2, *NO_CHECK, "--", *python(code))
    assert done.returncode == 7 and "[verdict] FAILED: rank 1" in done.stderr, done.stderr
    assert len(aws.describe(aws.jobs()[0])["attempts"]) == 1
    assert downloaded(aws, "last*") == [b"0", b"1"]


def test_ctrl_c_leaves_the_job_running_and_a_cancel_keeps_what_it_saves(aws):
    code = (
        "def save(*_):\n    " + SAVE + "    sys.exit()\n"
        "signal.signal(signal.SIGTERM, save); print('up')\n"
        "open(os.environ['BATCHGANG_OUTPUT_DIR'] + '/early.txt', 'w').close(); time.sleep(600)"
    )
    flags = ["--fleet", "cpu", "--nodes", 2, "--upload-interval", 1, *NO_CHECK]
    run = aws.start("submit", *flags, "--", *python(code))
    run.wait_for("] up", times=2)
    run.signal(signal.SIGINT)
    job = aws.jobs()[0]
    assert run.wait() == 130 and f"batchgang cancel {job}" in run.output
    wait_until(lambda: "early.txt" in str(aws.requests("s3:PutObject", nodes=True)), "an upload")
    assert aws.describe(job)["status"] == "RUNNING"
    assert aws.run("cancel", job[:8]).returncode == 0
    aws.wait(job)
    assert downloaded(aws, "last*") == [b"0", b"1"]


def test_a_failed_upload_is_no_success(aws):
    aws.fail("s3:PutObject", "deny", nodes=True)
    done = submit(aws, "--retries", 0, *NO_CHECK, "--", *python(SAVE + "print('saved')"))
    assert "[rank 0] saved" in done.stdout and "denied" in done.stderr.lower(), done.stderr
    assert done.returncode != 0 and "SUCCEEDED" not in done.stderr, done.stderr
    assert aws.describe(aws.jobs()[0])["status"] == "FAILED"
