import pytest

from batchgang_runtime.diagnosis.nan_losses import LossWatch

FORMATS = [
    "step 7 loss {}",
    "the loss is {}",
    "Loss at step 3: {}",
    "iter 7: loss {}, time 41.2ms, mfu 3.1%",
    "step 7: train loss {}, val loss {}",
    "Train: 0 [ 50/1251] Loss: {} ({})  Time: 0.4s",
    "{{'loss': {}, 'grad_norm': 1.5, 'epoch': 0.1}}",
    "{{'loss': '{}', 'epoch': '0.1'}}",
    '{{"train/loss": {}}}',
    "Epoch 1:  40%|####  | 4/10 [00:01<00:01, v_num=0, train_loss={}]",
    "\x1b[31mstep:  7  \x1b[32mloss:     {}  \x1b[33mmemory: 3GiB",
    " iteration 7/ 100 | lm loss: {} | loss scale: 1.0 |",
    "loss tensor({}, grad_fn=<MeanBackward0>)",
    "Loss (train): {} best_loss: 0.3",
]


def told(*lines):
    """The `times` of what is told as the lines come, and of what holds at the end."""
    watch, during = LossWatch(0), []
    for line in lines:
        during += filter(None, [watch.read(f"{line}\n".encode())])
    last = watch.at_the_end() or (during[-1] if during else None)
    return [each.times for each in during], last.times if last else 0


@pytest.mark.parametrize("nan", ["nan", "NaN", "NAN", "-nan"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_loss_that_stays_nan_is_told_once_and_one_that_recovers_is_taken_back(form, nan):
    good, bad = form.format(0.25, 0.25), form.format(nan, nan)
    assert told(good, good) == ([], 0)
    assert told(good, *[bad] * 5) == ([3], 5)
    assert told(good, bad, bad, good) == ([], 0)
    assert told(bad, bad, bad, good) == ([3, 0], 0)


@pytest.mark.parametrize(
    ("lines", "at_the_end"),
    [
        (["loss 0.5", "final loss: nan"], 1),
        (["loss nan", "aux_loss 0.0"] * 4, 4),
        (["{'loss': 0.0, 'grad_norm': nan, 'epoch': 1}"] * 2 + ["{'train_loss': 0.53}"], 2),
        (["skipping a batch with loss nan", "train_loss 0.5"], 0),
        (["loss: nan", *["loss_scale: 1"] * 4] * 3, 3),
        (["lr 0.1, best_loss: nan"], 0),
        (["loss nan count: 0", "Checked loss NaN/Inf: none found"], 0),
        (["val_loss nan"] * 3 + ["train_loss 0.5"] * 9, 0),
        (["{'loss': 0.7, 'grad_norm': nan}", "stop_on_nan_loss: True", "loss nanoGPT"], 0),
        (
            ["best_loss inf", "    loss = nan_to_num(loss)", "will skip a step if the loss is NaN"],
            0,
        ),
    ],
)
def test_only_a_nan_that_lasts_to_the_end_counts(lines, at_the_end):
    assert told(*lines)[1] == at_the_end
