"""Builds the real cpu.Dockerfile on a stand-in base, and runs it."""

import json
import re

import pytest
from image_store import CPU, PINS, ROOT, stage
from tiny_wheels import wheel

from support.gang import exit_codes
from support.network import DEAD_END

pytestmark = [pytest.mark.xdist_group("containers"), pytest.mark.timeout(1200)]


def refusal(store, context, base, keep_torch=1):
    output = store.refusal(CPU, context, BASE_IMAGE=base, KEEP_TORCH=keep_torch)
    return output.partition("\nbatchgang: ")[2] or pytest.fail(output)


def test_two_containers_pass_the_check_and_train(store, network, gang, cpu_image):
    # The working folder holds a module that would break a launcher that looked there.
    (gang.folder / "random.py").write_text("raise SystemExit('the wrong random.py')")
    runs = []
    for index in range(2):
        host = network.add_host(index)
        variables = {
            "AWS_BATCH_JOB_NUM_NODES": 2,
            "AWS_BATCH_JOB_NODE_INDEX": index,
            "AWS_BATCH_JOB_MAIN_NODE_INDEX": 1,
            "AWS_BATCH_JOB_ID": f"job-1#{index}",
            "AWS_BATCH_JOB_ATTEMPT": 1,
            "PYTHONPATH": "/nowhere",
            "OMP_NUM_THREADS": 1,  # the nodes share this machine's cores
            **{name: value for name, value in gang.environ.items() if name.startswith("AWS_")},
        }
        if index != 1:
            variables["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = network.address(1)
        container = store.run_command(
            cpu_image,
            f"--network=ns:/proc/{host[host.index('-t') + 1]}/ns/net",
            *("--dns=none", "--hostname=task", f"--add-host=task:{DEAD_END}"),
            *(f"--volume={gang.folder}:/job", "--workdir=/job"),
            f"--volume={ROOT / 'cli/batchgang/demo/train.py'}:/code/train.py:ro",
            *(f"--env={name}={value}" for name, value in variables.items()),
        )
        node = ["batchgang-node", "--report", gang.report_file.name]
        runs.append(gang.start([*container, *node, "--", "python", "/code/train.py", "--steps=20"]))

    assert exit_codes(runs) == [0, 0], runs[1].output
    assert gang.blame == ("succeeded", 0, [])
    check = gang.report["check"]
    assert (check["backend"], check["transport"]) == ("gloo", "tcp")
    assert check["network_gb_s"] > 0
    assert f"through eth0 ({network.address(1)})" in runs[1].output
    assert "[rank 1] training on" in runs[0].output
    first, *_, last = map(float, re.findall(r"loss (\S+)", runs[1].output))
    assert last < first - 1
    assert "every rank has the same weights" in runs[1].output


def test_it_holds_the_pinned_versions_and_the_users_extras(store, cpu_image):
    torch, boto3, _ = store.versions(cpu_image, "torch", "boto3", "iniconfig")
    assert (torch, boto3) == (f"{PINS['torch']}+cpu", PINS["boto3"])
    assert store.versions(cpu_image, "awscrt") == [PINS["awscrt"]]
    greeting = store.output(cpu_image, "sh", "-ec", "tree --version >/dev/null; hello")
    assert greeting == "Hello, world!"


def test_it_keeps_no_caches_and_none_of_this_machines_settings(store, cpu_image):
    places = [
        *store.settings.mounts,
        "/root/.cache",
        "/var/lib/apt/lists",
        "/var/cache/apt",
        "/tmp",
    ]
    find = 'for place; do [ ! -e "$place" ] || find "$place" -type f -size +0; done'
    assert store.output(cpu_image, "sh", "-ec", find, "sh", *places) == ""
    variables = json.loads(store.inspect(cpu_image, "{{json .Config.Env}}"))
    names = {variable.partition("=")[0] for variable in variables}
    assert names == {
        *("PATH", "PIP_BREAK_SYSTEM_PACKAGES", "PIP_ROOT_USER_ACTION"),
        *("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
    }


@pytest.mark.parametrize("image", ["cpu_image", "image_on_own_base"])
def test_a_job_can_install_its_own_requirements(store, image, request, tmp_path):
    (tmp_path / "requirements.txt").write_text(f"./{wheel(tmp_path, 'tool', '1.0').name}")
    steps = "python -m pip install -q --no-index -r requirements.txt; python -c 'import tool_first'"
    options = [f"--volume={tmp_path}:/job", "--workdir=/job"]
    assert store.output(request.getfixturevalue(image), "sh", "-ec", steps, options=options) == ""


def test_the_users_own_base_keeps_its_python_and_torch(store, image_on_own_base):
    image = image_on_own_base
    assert store.versions(image, "torch", "botocore", "boto3") == ["2.5.1", "1.43.107", "1.43.107"]
    code = "import os, sys; print(sys.executable, os.environ['NCCL_SOCKET_IFNAME'], end=' ');"
    code += "print(os.environ['GLOO_SOCKET_IFNAME'])"
    output = store.output(image, "batchgang-node", "--check=off", "--", "python", "-c", code)
    assert "/usr/bin/python3 =lo lo" in output


def test_a_requirement_for_another_torch_stops_the_build(store, own_base, tmp_path):
    message = refusal(store, stage(tmp_path, requirements="torch>=2.6"), own_base)
    assert "the image keeps torch==2.5.1" in message


def test_an_unknown_apt_package_stops_the_build(store, own_base, tmp_path):
    message = refusal(store, stage(tmp_path, apt="no-such-package"), own_base)
    assert message.startswith("apt could not install: no-such-package.")


def test_a_base_without_torch_is_refused(store, bare_base):
    assert refusal(store, ROOT, bare_base).startswith("the base image has no torch to keep")


def test_a_base_without_apt_is_refused(store, bare_base):
    with store.derive(bare_base, "localhost/no-apt") as root:
        (root / "usr/bin/apt-get").unlink()
        (root / "bin/bash").unlink()
    assert refusal(store, ROOT, "localhost/no-apt").startswith("the base image has no apt-get")


def test_a_switch_that_is_neither_0_nor_1_is_refused(store, bare_base):
    message = refusal(store, ROOT, bare_base, keep_torch="yes")
    assert "KEEP_TORCH must be 0 or 1, not 'yes'" in message
