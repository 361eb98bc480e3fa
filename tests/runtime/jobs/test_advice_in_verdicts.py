import pytest

from support.gang import NO_CHECK, python


@pytest.mark.parametrize(
    ("code", "error", "advice"),
    [
        ("import timm_", "No module named 'timm_'", "--requirements"),
        ("open('/no/data')", "No such file or directory: '/no/data'", "what --data brings"),
        ("import argparse; argparse.ArgumentParser().parse_args(['--local-rank=0'])",
         "unrecognized arguments: --local-rank=0", "--local-rank-arg"),
    ],
)  # fmt: skip
def test_the_fix_follows_the_original_error(gang, code, error, advice):
    run = gang.single(python(code), *NO_CHECK)
    assert run.wait() != 0
    assert run.verdict.index(error) < run.verdict.index("Likely cause") < run.verdict.index(advice)
    assert error in gang.report["evidence"]


@pytest.mark.parametrize("counted", [True, False])
def test_a_kill_is_put_down_to_memory_only_if_the_kernel_counted_one(gang, counted):
    (gang.folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if sys.argv[0].endswith('batchgang-node'):\n"
        "    from batchgang_runtime.system import memory\n"
        "    memory.oom_kills = lambda: 4 + os.path.exists('counted')\n"
    )
    code = f"{counted} and open('counted', 'w'); os.kill(os.getpid(), 9)"
    run = gang.single(python(code), *NO_CHECK, env={"PYTHONPATH": str(gang.folder)})
    assert run.wait() == 137
    assert ("the node had less memory" in run.verdict) is counted
