import pytest

from batchgang.submit.unexpanded import unexpanded_warnings

OUT = "$BATCHGANG_OUTPUT_DIR"


@pytest.mark.parametrize(
    ("command", "fixes"),
    [
        (["python", "t.py", f"--out={OUT}", f"{OUT}/a"], ["--output out"]),
        (["t", "${BATCHGANG_CHECKPOINT_DIR}/a", OUT], ["--checkpoints ckpt", "--output out"]),
        (["t", "$BATCHGANG_SHARED_DIR/a"], ["it is /shared"]),
        (["t", "$BATCHGANG_OUTPUT_DIR_2"], ["sh -c"]),
        (["bash", "run.sh", "-c", OUT], ["--output out"]),
        (["sh", "-c", 'ls "$1"', "sh", OUT], ["--output out"]),
        (["sh", "-c", f"ls {OUT}"], []),
        (["/bin/bash", "-euo", "pipefail", "-lc", f"ls {OUT}"], []),
        (["torchrun", "--no-python", "bash", "-c", f"ls {OUT}"], []),
        (["t", "out=${oc.env:BATCHGANG_OUTPUT_DIR}", "$HOME"], []),
        (["sh", "-c"], []),
    ],
)
def test_a_variable_that_no_shell_expands_gets_its_flag(command, fixes):
    warnings = unexpanded_warnings(command)
    assert all(fix in warning for fix, warning in zip(fixes, warnings, strict=True))


def test_nothing_expands_the_value_of_env():
    (warning,) = unexpanded_warnings(["sh", "-c", "ls $TO"], {"TO": OUT})
    assert f"{OUT} in --env TO" in warning
