"""Every example, with its real library, trains as one gang on two nodes."""

import os
import re

import pytest

from support.framework_runs import (
    EXAMPLES,
    assert_disjoint_data,
    assert_one_gang,
    example,
    library_variables,
    records,
    run_observed,
)
from support.gang import NO_CHECK

MODEL = "distilbert/distilgpt2"
TO_REACH_THE_HUB = re.compile(
    r"HF_(HUB_\w+|HOME|ENDPOINT)|SSL_CERT_\w+|\w+_CA_BUNDLE|(?i:\w+_proxy)"
)


def test_no_training_script_knows_of_batchgang():
    folders = ("ddp", "fsdp2", "lightning", "transformers", "accelerate", "deepspeed")
    scripts = [file for folder in folders for file in (EXAMPLES / folder).glob("*.py")]
    assert len(scripts) == 8
    assert not [file for file in scripts if "batchgang" in file.read_text().lower()]


def test_ddp_trains_one_model_and_fsdp2_saves_the_same_one_in_shards(gang):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    run_observed(gang, example("ddp/train.py"))
    assert_one_gang(gang)
    ddp_sums = records(gang)[0]["sums"]

    run_observed(gang, example("fsdp2/train.py", "saved"))
    shards = records(gang)
    assert_disjoint_data(shards, 256)
    assert shards[0]["weights"] != shards[1]["weights"]
    assert len(list(gang.folder.glob("saved/*.distcp"))) == 2
    dcp_to_torch_save(gang.folder / "saved", gang.folder / "whole.pt")
    whole = torch.load(gang.folder / "whole.pt")["model"]
    names = ("0.weight", "0.bias", "2.weight", "2.bias")
    assert [whole[name].sum().item() for name in names] == pytest.approx(ddp_sums, abs=1e-4)


def test_fabric(gang):
    run_observed(gang, example("lightning/train_fabric.py"))
    assert_one_gang(gang)


def test_accelerate_without_its_launcher_and_without_our_variables_is_called_out(gang):
    command = example("accelerate/train.py")
    options = (*NO_CHECK, "--no-framework-defaults")
    run = gang.local(2, command, *options, env=library_variables(gang))
    assert run.wait() == 0, run.output
    assert re.search(r"warning: train.py:\d+ on node \d is training without a word", run.output)
    assert "trained without using their process group" in gang.report["summary"]
    assert "UNRELATED COPIES" in run.verdict


def test_a_plain_trainer_fine_tunes_distilgpt2(gang):
    from huggingface_hub import constants

    hub = {name: value for name, value in os.environ.items() if TO_REACH_THE_HUB.fullmatch(name)}
    hub = {"HF_HUB_OFFLINE": None, "HF_HOME": constants.HF_HOME, **hub}
    fetch = f"import huggingface_hub as h; h.hf_hub_download({MODEL!r}, 'config.json')"
    probe = gang.start(["python", "-c", fetch], {**library_variables(gang), **hub})
    if probe.wait():
        pytest.skip(f"cannot get {MODEL} from the model hub: {probe.output.splitlines()[-1]}")

    command = example("transformers/finetune.py", "--steps", "1", "--length", "16")
    run = run_observed(gang, command, env=hub)
    assert_one_gang(gang, samples=4)
    [loss] = re.findall(r"'loss': '?([\d.]+)", run.output)
    assert float(loss) < 8  # an untrained model's would be near 11
    assert (gang.folder / "finetuned/model.safetensors").stat().st_size > 300e6
