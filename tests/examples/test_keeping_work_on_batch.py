"""The README's path to AWS, on the stand-in: an unmodified script keeps its work."""

import json
import shutil
import uuid

from batchgang.aws.identity import URL_TAG
from batchgang_runtime.model.job_file import JobPlace
from support.framework_runs import EXAMPLES
from support.gang import NO_CHECK, wait_until

# It holds the first attempt still between two checkpoints, so the node is lost at a known step.
HOLD = """
import os, sys, time
def hold(event, arguments):
    if event == "os.mkdir" and "checkpoint-4" in str(arguments[0]):
        time.sleep(600)
if os.environ.get("AWS_BATCH_JOB_ATTEMPT") == "1":
    sys.addaudithook(hold)
"""


def put_in_s3(aws, folder):
    prefix = f"jobs/sets-{uuid.uuid4().hex}/{folder.name}"  # jobs may read that prefix
    for file in folder.iterdir():
        aws.client("s3").upload_file(str(file), aws.cluster["bucket"], f"{prefix}/{file.name}")
    return f"s3://{aws.cluster['bucket']}/{prefix}"


def test_a_plain_trainer_loses_a_node_resumes_and_its_model_comes_back(aws, tmp_path_factory):
    import torch
    from transformers import AutoModelForCausalLM, ByT5Tokenizer, GPT2Config

    base, data = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("data")
    config = GPT2Config(vocab_size=384, n_positions=64, n_embd=16, n_layer=1, n_head=1)
    untrained = AutoModelForCausalLM.from_config(config)
    untrained.save_pretrained(base)
    ByT5Tokenizer().save_pretrained(base)
    (data / "a.txt").write_text("all work and no play " * 300)
    shutil.copy(EXAMPLES / "transformers/train.py", aws.folder)
    (aws.folder / "sitecustomize.py").write_text(HOLD)

    submitted = aws.run(
        *("submit", "--fleet", "cpu", "--nodes", "2", "--detach", *NO_CHECK),
        *("--data", f"data={put_in_s3(aws, data)}", "--data", f"base={put_in_s3(aws, base)}"),
        *("--checkpoints", "out", "--node-timeout", "15", "--env", "PYTHONPATH=."),
        *("--", "python", "train.py", "--model=base", "--steps=6", "--save-every=2"),
    )
    assert submitted.returncode == 0, submitted.stderr
    job = submitted.stdout.strip()
    saved = aws.shared / "checkpoints" / job / "checkpoint-2"
    wait_until(
        lambda: (saved / "trainer_state.json").exists() and (saved / "rng_state_1.pth").exists(),
        lambda: "\n".join(aws.lines(job, 0)),
    )
    aws.lose_host(job, node=1)
    aws.wait(job, "RUNNING", attempt=2)
    assert aws.wait(job)["status"] == "SUCCEEDED", aws.lines(job, 0)
    assert "BAD NODE: node 1" in "\n".join(aws.lines(job, 0, 1))
    assert "[rank 1] resuming from out/checkpoint-2" in aws.lines(job, 1, 2)

    downloaded = aws.run("download", job, "--to", "back")
    assert downloaded.returncode == 0, downloaded.stderr
    back = aws.folder / "back"
    assert [each.name for each in back.iterdir()] == ["out"]  # not the data, nor the code
    assert (
        json.loads((back / "out/checkpoint-6/trainer_state.json").read_text())["global_step"] == 6
    )
    trained = AutoModelForCausalLM.from_pretrained(back / "out")
    assert not torch.equal(trained.lm_head.weight, untrained.lm_head.weight)
    place = JobPlace.from_url(aws.describe(job)["tags"][URL_TAG])
    of_the_child = {"Bucket": place.bucket, "Prefix": place.node_outputs_prefix(2, 1)}
    assert aws.client("s3").list_objects_v2(**of_the_child)["KeyCount"] == 0


def test_what_a_script_writes_comes_back_and_a_file_that_one_node_lacks_is_named(aws):
    (aws.folder / "notes.txt").write_text("uploaded")
    line = (
        "if [ $RANK = 0 ]; then mkdir -p out/step-1; echo weights > out/step-1/w; "
        "ln -s step-1 out/latest; echo secret > .env; touch $BATCHGANG_CHECKPOINT_DIR/saved; fi; "
        "until [ -e $BATCHGANG_CHECKPOINT_DIR/saved ]; do sleep 0.1; done; cat out/step-1/w"
    )
    run = aws.run("submit", "--fleet", "cpu", "--nodes", "2", *NO_CHECK, "--", "sh", "-c", line)
    assert run.returncode == 1, run.stderr
    assert "Node 1 does not have out/step-1/w, which node 0 has." in run.stderr
    assert "On node 0, 1 file stays behind: .env." in run.stderr
    assert aws.run("download", "--to", "back").returncode == 0
    back = aws.folder / "back"
    assert [each.name for each in back.iterdir()] == ["out"]
    assert (back / "out/latest").is_symlink()
    assert (back / "out/latest/w").read_text() == "weights\n"
