"""A job remembers itself, runs again, waits for another, and reads that one's outputs."""

import json
import re
import subprocess
from dataclasses import replace

import pytest

from batchgang.aws.cluster import open_cluster, readable_secrets
from batchgang.client import Client
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.live import GangUse, Snapshot
from batchgang_runtime.model.verdict import Cause, failed
from support.in_process import command_in
from support.watched_jobs import store_report

CPU = ("submit", "--fleet", "cpu")
SECRET_ARN = "arn:aws:secretsmanager:us-east-1:123456789012:secret:"


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


@pytest.fixture
def detach(batchgang):
    def detach(*words):
        done = batchgang("submit", "--detach", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return detach


def planned(batchgang, *words):
    done = batchgang("submit", "--dry-run", *words)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def variables_of(plan):
    [override] = plan["submit_job"]["nodeOverrides"]["nodePropertyOverrides"]
    return {e["name"]: e["value"] for e in override["containerOverrides"]["environment"]}


def git(folder, *words):
    argv = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    return subprocess.run(argv, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_status_shows_what_was_asked_and_no_secret_also_once_batch_has_forgotten(
    aws, batchgang, detach
):
    aws.plan(simulated=True, exit_codes=[0])
    (aws.folder / "train.py").write_text("print(1)\n")
    for words in (("init", "-b", "main"), ("add", "."), ("commit", "-m", "first")):
        git(aws.folder, *words)
    commit = git(aws.folder, "rev-parse", "HEAD").strip()
    (aws.folder / "train.py").write_text("print(2)\n")
    secrets = ["--env", "HF_TOKEN=hush-1", "--env", "INDEX=https://me:hush-2@host/simple"]
    secrets += ["--secret", "KEY=fake/token", "--setup", "login --token hush-3"]
    command = "MAX_TOKENS=2048", "python", "train.py", "--api-key", "hush-4", "--password=hush-5"
    job = detach("--fleet", "cpu", "--tag", "a=b", "--timeout", "2h", *secrets, "--", *command)
    aws.forget(job)

    text, facts = batchgang("status", "train").stdout, batchgang("status", job, "--json").stdout
    assert "hush" not in text + facts and "Batch has forgotten it" in text
    assert "command: python train.py --api-key HIDDEN --password=HIDDEN\n" in text
    assert "HF_TOKEN=HIDDEN INDEX=https://HIDDEN@host/simple MAX_TOKENS=2048\n" in text
    assert "secrets: KEY from fake/token" in text and "--tag a=b --timeout 7200" in text
    assert f"at commit {commit[:12]} on main with uncommitted changes" in text
    assert f"image: {aws.fleet('cpu')['image']}" in text
    assert json.loads(facts)["request"]["git"]["commit"] == commit
    assert planned(batchgang, "--like", "train")["job_file"]["env"]["HF_TOKEN"] == "hush-1"


@pytest.mark.parametrize(
    ("given", "to_add"),
    [
        ("fake/token", None),
        ("fake/keys:hf::", None),
        (f"{SECRET_ARN}fake/token-AbCdEf:hf::", None),
        (f"{SECRET_ARN}fake/token", None),
        ("fake/tokens:hf::", "fake/tokens"),
        (f"{SECRET_ARN}fake-AbCdEf", f"{SECRET_ARN}fake-AbCdEf"),
        (f"{SECRET_ARN.replace('us-east', 'eu-west')}fake/token",) * 2,
        (f"{SECRET_ARN.replace('123', '321')}fake/token",) * 2,
    ],
)
def test_a_secret_that_the_config_does_not_list_is_warned_of(batchgang, given, to_add):
    words = "--fleet", "cpu", "--no-upload", "--dry-run", "--secret", f"KEY={given}"
    done = batchgang("submit", *words, "--", "true")
    assert done.returncode == 0
    assert re.findall(r'Add "(.*)" to secrets', done.stderr) == ([to_add] if to_add else [])


def test_a_cluster_that_does_not_list_its_secrets_gives_no_such_warning(aws):
    client, cluster = open_cluster()
    assert readable_secrets(client, cluster) == ["fake/token", "fake/keys"]
    assert readable_secrets(client, replace(cluster, lists_secrets=False)) is None


def test_a_held_job_counts_as_failed(aws, batchgang, detach):
    aws.plan(simulated=True)
    job = detach("--fleet", "cpu", "--no-upload", "--hold-on-failure", "1h", "--", "train")
    place = JobPlace.from_url(json.loads(batchgang("status", job, "--json").stdout)["url"])
    aws.wait(job, "RUNNING")
    assert job[:8] not in batchgang("ls", "--status", "failed").stdout
    held = Snapshot(job, 1, "holding", 9, 5, GangUse(), (), failure="it broke", hold_s=60)
    aws.client("s3").put_object(Bucket=place.bucket, Key=place.live_key, Body=held.to_json())
    assert job[:8] in batchgang("ls", "--status", "failed").stdout
    for flag, said in (("--after", "would never run"), ("--resume", "only being held: end that")):
        refused = batchgang(*CPU, "--no-upload", "--dry-run", flag, job, "--", "true")
        assert refused.returncode == 78 and said in refused.stderr


def test_a_hold_is_priced_within_the_cap(batchgang):
    limits = "--nodes", "8", "--max-cost", "50", "--hold-on-failure", "2h"
    said = batchgang("submit", "--fleet", "gpu", "--no-upload", "--dry-run", *limits, "--", "true")
    assert "held until its time or money runs out, which costs up to $50.00" in said.stderr


def test_status_hides_a_secret_that_the_verdict_quotes(aws, batchgang, detach):
    aws.plan(simulated=True)
    job = detach("--fleet", "cpu", "--no-upload", "--", "train", "--api-key", "hush-1")
    place = JobPlace.from_url(json.loads(batchgang("status", job, "--json").stdout)["url"])
    error = "unrecognized arguments: --api-key hush-1"
    aws.wait(job, "RUNNING")
    held = Snapshot(job, 1, "holding", 9, 5, GangUse(), (), failure=error, hold_s=60)
    aws.client("s3").put_object(Bucket=place.bucket, Key=place.live_key, Body=held.to_json())
    assert "failed: unrecognized arguments: --api-key HIDDEN" in batchgang("status", job).stdout
    store_report(aws, place, failed(Cause.RANK_FAILED, error, error, error, 2))
    aws.exit(job, 0, 2)
    aws.wait(job)

    text, facts = batchgang("status", job).stdout, batchgang("status", job, "--json").stdout
    assert "FAILED: unrecognized arguments: --api-key HIDDEN" in text
    assert "hush" not in text + facts


def test_like_sends_the_same_job_from_another_folder_but_for_what_is_given(
    aws, batchgang, detach, monkeypatch, tmp_path
):
    aws.plan(simulated=True, exit_codes=[0])
    (aws.folder / "run.sh").write_text("#SBATCH --nodes=3\ntorchrun --standalone train.py\n")
    (aws.folder / "link.sh").symlink_to("run.sh")
    (aws.folder / "sets").symlink_to("/shared/sets")
    line = "--fleet cpu --env A=1 --env B=2 --spares 1 --retries 3 --output out --max-cost 9"
    words = *line.split(), "--", "bash", "run.sh"
    first, job = planned(batchgang, *words), detach(*words)
    (aws.folder / "run.sh").unlink()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "other.py").touch()
    monkeypatch.chdir(elsewhere)

    again = planned(batchgang, "--like", job)
    own = dict.fromkeys(("BATCHGANG_JOB_URL", "BATCHGANG_TOKEN"))
    assert variables_of(again) | own == variables_of(first) | own
    for part in ("job_file", "upload", "submission"):
        assert again[part] == first[part]
    assert again["submit_job"]["nodeOverrides"]["numNodes"] == 4
    assert again["submit_job"]["retryStrategy"]["attempts"] == 4

    changed = planned(batchgang, "--like", job, "--env", "B=3", "--nodes", 1, "--spares", 0)
    assert changed["job_file"]["env"] == {"A": "1", "B": "3"}
    assert changed["submit_job"]["nodeOverrides"]["numNodes"] == 1
    new = planned(batchgang, "--like", job, "--new-code", "--", "python", "other.py")
    assert new["upload"]["entries"] == ["other.py"]

    by_program = Client().submit([], like=job, env={"A": "0"})
    request = json.loads(batchgang("status", by_program, "--json").stdout)["request"]
    assert (request["variables"], request["options"]["retries"]) == ({"A": "0", "B": "2"}, 3)
    assert request["code"] == first["job_file"]["code_key"]


def test_like_does_not_borrow_a_colleagues_secret_or_guess_at_what_is_gone(aws, batchgang, detach):
    aws.plan(simulated=True, exit_codes=[0])
    (aws.folder / "train.py").write_text(f"# {aws.folder}\n")
    job = detach("--fleet", "cpu", "--env", "WANDB_API_KEY=theirs", "--", "python", "train.py")
    aws.sign_in("Research", "colleague")
    assert "WANDB_API_KEY seems to hold a secret" in batchgang("submit", "--like", job).stderr
    plan = planned(batchgang, "--like", job, "--env", "WANDB_API_KEY=mine")
    assert plan["job_file"]["env"] == {"WANDB_API_KEY": "mine"}

    place, s3 = JobPlace.from_url(aws.describe(job)["tags"]["batchgang:url"]), aws.client("s3")
    for key, said in (
        (plan["job_file"]["code_key"], "--new-code"),
        (place.submission_key, "no record"),
    ):
        s3.delete_object(Bucket=place.bucket, Key=key)
        refused = batchgang("submit", "--like", job, "--env", "WANDB_API_KEY=mine")
        assert refused.returncode == 78 and said in refused.stderr
    assert "command: python train.py" in batchgang("status", job).stdout
    assert aws.jobs() == [job]


def test_a_job_file_gives_the_request_that_its_flags_would(aws, batchgang, monkeypatch):
    text = 'command = "python a.py"\nfleet = "large"\nnodes = 3\nhang_timeout = "5m"\nenv.A = 1\n'
    (aws.folder / "job.toml").write_text(text)
    from_file = planned(batchgang, "-f", "job.toml", "--fleet", "cpu")
    flags = "--fleet cpu --nodes 3 --hang-timeout 5m --env A=1 -- python a.py"
    from_flags = planned(batchgang, *flags.split())
    assert from_file["job_file"] == from_flags["job_file"]
    assert from_file["submission"] == from_flags["submission"]
    assert variables_of(from_file)["BATCHGANG_HANG_TIMEOUT"] == "300"
    (aws.folder / "job.toml").write_text(f'{text}cluster = "other"\nregion = "eu-west-1"\n')
    monkeypatch.setenv("BATCHGANG_CLUSTER", "fake")
    assert planned(batchgang, "-f", "job.toml")["submit_job"]["jobQueue"] == "batchgang_fake_large"
    assert "none.toml: cannot be read" in batchgang("submit", "-f", "none.toml").stderr


def test_a_job_waits_without_nodes_and_never_runs_after_a_failure(aws, batchgang, detach):
    aws.plan(simulated=True)
    first = detach("--fleet", "cpu", "--name", "first", "--", "true")
    second = detach("--fleet", "cpu", "--name", "second", "--after", "first", "--", "true")
    third = detach("--fleet", "cpu", "--data", "in=job:second", "--", "true")
    aws.wait(second, "PENDING")
    assert f"PENDING (after {first[:8]})" in batchgang("ls").stdout
    aws.exit(first, 0, 0)
    aws.exit(second, 0, 3)
    assert not aws.wait(third)["attempts"]
    followed = batchgang("logs", "-f", third)
    assert followed.returncode == 143 and "never ran" in followed.stderr
    assert "STOPPED (never ran)" in batchgang("ls", "--status", "stopped").stdout

    url = JobPlace.from_url(aws.describe(second)["tags"]["batchgang:url"])
    partial = url.node_outputs_prefix(1, 0) + "model"
    aws.client("s3").put_object(Bucket=url.bucket, Key=partial, Body=b"half")
    for words in ((*CPU, "--after", "second", "--", "true"), ("submit", "--like", third)):
        refused = batchgang(*words)
        assert refused.returncode == 78 and "would never run" in refused.stderr
    late = planned(batchgang, "--fleet", "cpu", "--after", "first", "--", "true")
    assert "dependsOn" not in late["submit_job"] and len(aws.jobs()) == 3


def test_a_chain_that_runs_again_does_not_read_the_old_model_unasked(aws, batchgang, detach):
    aws.plan(simulated=True)
    old = detach("--fleet", "cpu", "--name", "train", "--", "true")
    detach("--fleet", "cpu", "--name", "evaluate", "--data", "model=job:train/out", "--", "true")
    new, again = detach("--like", "train"), ("--like", "evaluate", "--after", "train")
    refused = batchgang("submit", *again)
    assert refused.returncode == 78 and f"Add --data model=job:{new}/out," in refused.stderr
    for chosen, waits_for in ((new, [new]), (old, [new, old])):
        plan = planned(batchgang, *again, "--data", f"model=job:{chosen}/out")
        assert [each["jobId"] for each in plan["submit_job"]["dependsOn"]] == waits_for


def test_a_flag_wins_over_an_assignment_in_a_files_command(aws, batchgang):
    (aws.folder / "job.toml").write_text('command = "LR=3 SEED=1 python a.py"\nfleet = "cpu"\n')
    plan = planned(batchgang, "-f", "job.toml", "--env", "LR=5")
    assert plan["job_file"]["env"] == {"LR": "5", "SEED": "1"}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--secret", f"HF_TOKEN=hf_{'hush' * 8}"), "seems to have been given a token"),
        (("--data", ".=job:first"), "the folder of --data is '.', but must be a folder inside"),
        (("--requirements", "new.txt"), "--new-code"),
    ],
)
def test_a_mistake_beside_like_is_refused_in_the_users_own_terms(
    aws, batchgang, detach, words, said
):
    aws.plan(simulated=True)
    (aws.folder / "train.py").write_text(f"# {aws.folder}\n")
    secret = "--secret", "HF_TOKEN=hf_token_of_the_whole_research_team"
    detach("--fleet", "cpu", "--name", "first", *secret, "--", "true")
    (aws.folder / "new.txt").write_text("six\n")
    refused = batchgang("submit", "--like", "first", *words)
    assert refused.returncode == 78 and said in refused.stderr and "hush" not in refused.stderr


def test_a_chain_may_share_a_checkpoint_folder_and_a_fork_may_not(aws, batchgang, detach):
    aws.plan(simulated=True)
    chain = [detach("--fleet", "cpu", "--checkpoints", "out", "--", "true")]
    for _ in range(2):
        chain.append(detach("--like", chain[-1], "--after", chain[-1], "--resume", chain[-1]))
    fork = "--like", chain[0], "--after", chain[1], "--resume", chain[1]
    assert f"job {chain[2][:8]} " in batchgang("submit", *fork).stderr
    assert aws.jobs() == chain
    batchgang("cancel", chain[2])
    assert "would never run" in batchgang(*CPU, "--after", chain[2], "--", "true").stderr
    detach(*fork)


@pytest.mark.parametrize("how", ["--resume=first", "--env=BATCHGANG_CHECKPOINT_DIR=/shared/own"])
def test_like_shares_a_checkpoint_folder_only_when_asked_to(aws, batchgang, detach, how):
    aws.plan(simulated=True, exit_codes=[0])
    aws.wait(first := detach("--fleet", "cpu", "--name", "first", "--", "true"))
    aws.wait(job := detach("--fleet", "cpu", how, "--after", "first", "--", "true"))
    fresh = planned(batchgang, "--like", job, "--without", "after")
    assert (fresh["job_file"]["checkpoint_id"], fresh["job_file"]["env"]) == (None, {})
    assert fresh["submission"]["options"] == {"fleet": "cpu"}
    folder = variables_of(planned(batchgang, "--like", job, "--resume", job))
    assert folder["BATCHGANG_CLAIMED_FOLDER"].endswith(first if "first" in how else "/shared/own")
    assert "has only fleet, " in batchgang("submit", "--like", job, "--without", "data").stderr


def test_outputs_arrive_merged_from_the_attempt_that_succeeded(aws, batchgang, detach):
    writes = """mkdir -p out/step-2; cd out; echo "$AWS_BATCH_JOB_ATTEMPT $RANK" > model
    echo shard > step-2/shard-$RANK; ln -s step-2 last; ln -s /etc/passwd outside; ln -s loop loop
    if [ $AWS_BATCH_JOB_ATTEMPT = 1 ]; then
      touch stale; if [ $RANK = 1 ]; then kill $PPID; fi; sleep 60
    fi"""
    reads = "cat in/model; find in one -type f | sort | xargs"
    quick = "--fleet", "cpu", "--check", "off"
    detach(*quick, "--nodes", 2, "--name", "made", "--", "bash", "-c", writes)
    data = "--data", "in=job:made/out/", "--data", "one=job:made/out/last/shard-1"
    files = "in/last/shard-0 in/last/shard-1 in/model in/model.node-1 in/step-2/shard-0"
    done = batchgang("submit", *quick, *data, "--", "bash", "-c", reads)
    assert done.stdout == f"[rank 0] 2 0\n[rank 0] {files} in/step-2/shard-1 one/shard-1\n", (
        done.stderr
    )

    here = aws.run("local", "--nodes", 1, "--check", "off", *data, "--", "bash", "-c", reads)
    assert here.stdout == done.stdout, here.stderr
    refused = batchgang(*CPU, "--data", "in=job:made/none", "--", "true")
    assert refused.returncode == 78 and "left no none" in refused.stderr
