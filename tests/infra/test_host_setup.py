"""Runs a fleet's whole user data for real, on a stand-in host."""

import asyncio
import email
import json
import subprocess
import sys
from pathlib import Path

import pytest
from sample_configs import BLOCK, ECR_REGISTRY, FILE_SYSTEM, LUSTRE, ROOT, config, fleet
from stand_in_host import DOCKER_OPTIONS, Host

from batchgang_infra.config.load import parse_config
from batchgang_infra.host.user_data import MAX_BYTES, user_data
from batchgang_infra.model.fleet_plan import plan_fleets
from batchgang_infra.names import RETIRE_PATH
from batchgang_runtime.agent.retirement import ask_host_to_leave
from batchgang_runtime.protocol.spares import Retire

MEMLOCK = "--default-ulimit memlock=-1:-1"


def data_for(instance_type, *, extra=None, shared=None, **keys):
    cluster = parse_config(config(fleets={"a": fleet(instance_type, **keys)}, shared=shared or {}))
    return user_data(plan_fleets(cluster.config)[0], cluster.config, extra)


def succeeds(host, data):
    results = host.run(data)
    assert [each.returncode for each in results] == [0] * len(results), results
    return results


def docker_options(host):
    """systemd takes the last assignment."""
    lines = host.read("etc/sysconfig/docker").splitlines()
    return [line for line in lines if line.startswith("OPTIONS=")][-1]


def test_shellcheck_passes_the_script_as_written_and_as_sent(tmp_path):
    data = data_for("p5.48xlarge", iommu="off", shared=LUSTRE)
    sent = tmp_path / "sent.sh"
    sent.write_text(email.message_from_string(data).get_payload(0).get_payload())
    shellcheck = Path(sys.executable).with_name("shellcheck")
    written = (ROOT / "infra/batchgang_infra/host").glob("*.sh")
    subprocess.run([shellcheck, *written, sent], check=True, timeout=200)


def test_a_plain_host_gets_container_defaults_and_joins_without_a_reboot(tmp_path):
    host = Host(tmp_path)
    succeeds(host, data_for("c6i.xlarge"))
    assert host.agent_may_start
    assert host.read("etc/ecs/ecs.config").split() == [
        "ECS_CONTAINER_STOP_TIMEOUT=120s",
        "ECS_AWSVPC_BLOCK_IMDS=true",
    ]
    assert docker_options(host) == f'OPTIONS="{DOCKER_OPTIONS} {MEMLOCK}"'
    # A blocking call would wait for cloud-init, which waits for this script.
    assert [call for call in host.calls("systemctl") if "daemon-reload" not in call] == [
        "systemctl --no-block try-restart docker.service"
    ]
    assert (tmp_path / "scratch").stat().st_mode & 0o7777 == 0o1777
    assert not host.calls("grubby") + host.calls("systemd-run") + host.calls("mkfs.xfs")


@pytest.mark.parametrize(
    ("before", "kept"),
    [(None, ""), ("OPTIONS='--debug'", "--debug"), ("# memlock=-1\nOPTIONS=--debug\n", "--debug")],
)
def test_a_custom_amis_own_settings_survive(tmp_path, before, kept):
    host = Host(tmp_path)
    (tmp_path / "etc/sysconfig/docker").unlink()
    if before:
        host.write("etc/sysconfig/docker", before)
    host.write("etc/ecs/ecs.config", "ECS_CLUSTER=ours")
    succeeds(host, data_for("c6i.xlarge"))
    assert docker_options(host) == f'OPTIONS="{kept} {MEMLOCK}"'
    assert host.read("etc/ecs/ecs.config").splitlines()[0] == "ECS_CLUSTER=ours"


def test_instance_disks_are_striped_and_the_root_disk_is_left_alone(tmp_path):
    host = Host(tmp_path, nvme_disks=4)  # the root disk is nvme2n1
    succeeds(host, data_for("g6.12xlarge"))
    disks = " ".join(f"/dev/nvme{n}n1" for n in (0, 1, 3, 4))
    assert host.calls("mdadm") == [
        f"mdadm --create /dev/md/scratch --run --level=0 --raid-devices=4 {disks}"
    ]
    assert host.calls("mkfs.xfs") == ["mkfs.xfs -f -K -L scratch /dev/md/scratch"]
    assert host.read("mounted").split() == ["/scratch"]
    assert "RequiresMountsFor=/scratch\n" in host.agent_unit
    assert host.agent_may_start


def test_a_single_disk_needs_no_raid(tmp_path):
    host = Host(tmp_path, nvme_disks=1)
    succeeds(host, data_for("g5.xlarge"))
    assert host.calls("mkfs.xfs") == ["mkfs.xfs -f -K -L scratch /dev/nvme1n1"]
    assert not host.calls("dnf")


def test_lustre_is_mounted_before_the_agent_starts(tmp_path):
    host = Host(tmp_path)
    succeeds(host, data_for("c6i.xlarge", shared=LUSTRE))
    source = f"{FILE_SYSTEM}.fsx.us-east-1.amazonaws.com@tcp:/abcd1234"
    assert f"{source} /shared lustre relatime,flock,_netdev" in host.read("etc/fstab")
    assert host.calls("dnf") == ["dnf install -y lustre-client"]
    assert host.read("mounted").split() == ["/shared"]
    assert "RequiresMountsFor=/scratch /shared\n" in host.agent_unit


@pytest.mark.parametrize("broken", ["dnf", "grubby", "lsblk", "mkfs.xfs", "mount", "systemd-run"])
def test_a_half_prepared_host_takes_no_jobs(tmp_path, broken):
    host = Host(tmp_path, nvme_disks=8)
    host.stand_in(broken, "exit 1")
    host.write("var/log/cloud-init-output.log", "its last words\n")
    (result,) = host.run(data_for("p5.48xlarge", iommu="off", shared=LUSTRE))
    assert result.returncode != 0
    assert host.calls(broken)
    assert not host.agent_may_start
    assert "batchgang: host setup failed with 1 at: " in host.read("dev/console")
    assert "batchgang: its last words" in host.read("dev/console")
    assert broken == "lsblk" or broken in host.read("dev/console")


def test_a_locked_package_manager_is_tried_again(tmp_path):
    host = Host(tmp_path, nvme_disks=8)
    host.stand_in("dnf", '[ "$(grep -c ^dnf "$root/calls")" = 3 ] && cp "$root/mdadm" "$root/bin"')
    succeeds(host, data_for("p5.48xlarge"))
    assert host.agent_may_start and not host.read("dev/console")


@pytest.mark.parametrize(
    ("image", "logins"),
    [(f"{ECR_REGISTRY}/team/torch:gpu-1", ["us-west-2"]), ("registry.invalid/torch:1", [])],
)
def test_a_host_pulls_its_fleets_image_as_its_agent_starts(tmp_path, image, logins):
    host = Host(tmp_path)
    host.write("description", json.dumps({"queue": "q", "image": image, "zone": "z"}))
    succeeds(host, data_for("c6i.xlarge"))
    assert not host.calls("docker")
    assert [each.returncode for each in host.start_agent()] == [0]
    asked, *more = host.calls("aws")
    assert "get-parameter --region us-east-1 --name /batchgang/research/fleets/a " in asked
    assert [each.split()[-1] for each in more] == logins
    assert host.calls("docker")[len(logins) :] == [f"docker pull --quiet {image}"]


@pytest.mark.parametrize(("minutes", "last"), [(20, "true"), (0, "false")])
def test_a_warm_host_keeps_its_image_whatever_batch_adds_later(tmp_path, minutes, last):
    host = Host(tmp_path)
    succeeds(host, data_for("c6i.xlarge", keep_warm_minutes=minutes))
    file = "etc/ecs/ecs.config"
    host.write(file, host.read(file) + "ECS_DISABLE_IMAGE_CLEANUP=false")
    host.start_agent()
    assert host.read(file).splitlines()[-1] == f"ECS_DISABLE_IMAGE_CLEANUP={last}"


def test_the_newer_setup_gives_way_to_a_capacity_block_and_to_a_long_script():
    first = data_for("p5.48xlarge", host_setup=1)
    assert data_for("p5.48xlarge", capacity_block=BLOCK) == first
    assert "pull_image" in data_for("p5.48xlarge", capacity_block=BLOCK, host_setup=2)
    long = "#!/bin/bash\n" + "#" * (MAX_BYTES - len(first) - 200)
    assert len(data_for("p5.48xlarge", extra=long)) <= MAX_BYTES


@pytest.mark.parametrize(
    ("instance_type", "iommu", "arguments"),
    [
        ("g4dn.metal", "passthrough", "intel_iommu=on iommu=pt"),
        ("g4dn.metal", "off", "intel_iommu=off"),
        ("p5.48xlarge", "passthrough", "iommu=pt"),
        ("p5.48xlarge", "off", "amd_iommu=off"),
    ],
)
def test_iommu_arguments_cost_one_reboot_before_the_agent_joins(
    tmp_path, instance_type, iommu, arguments
):
    host, data = Host(tmp_path, nvme_disks=2), data_for(instance_type, iommu=iommu, shared=LUSTRE)
    succeeds(host, data)
    assert host.calls("grubby") == [f"grubby --update-kernel=ALL --args={arguments}"]
    (reboot,) = host.calls("systemd-run")
    assert {"--no-block", "--property=After=cloud-final.service"} < set(reboot.split())
    assert reboot.endswith(" systemctl reboot")
    assert not host.agent_may_start

    host.reboot()
    assert host.agent_may_start  # cloud-init runs user data on the first boot only
    assert host.read("mounted").split() == ["/", "/scratch", "/shared"]

    # An AMI may be set to run it on every boot.
    files = ["etc/fstab", "etc/ecs/ecs.config", "etc/sysconfig/docker"]
    before = list(map(host.read, files))
    (result,) = succeeds(host, data)
    assert host.agent_may_start
    assert list(map(host.read, files)) == before
    assert not host.calls("systemd-run") + host.calls("mkfs.xfs") + host.calls("mdadm")
    assert result.stderr == ""


def test_arguments_that_do_not_stick_cause_no_second_reboot(tmp_path):
    host, data = Host(tmp_path), data_for("c6i.xlarge", iommu="off")
    succeeds(host, data)
    host.reboot(arguments_stick=False)
    (result,) = succeeds(host, data)
    assert "still lacks 'intel_iommu=off'" in result.stderr
    assert not host.calls("systemd-run")
    assert host.agent_may_start


@pytest.mark.parametrize(
    ("cmdline", "reboots"),
    [("iommu=pt ro intel_iommu=on", 0), ("intel_iommu=on amd_iommu=pt", 1), ("iommu=pt", 1)],
)
def test_only_an_ami_with_all_the_arguments_skips_the_reboot(tmp_path, cmdline, reboots):
    host = Host(tmp_path)
    host.write("proc/cmdline", f"{cmdline}\n")
    succeeds(host, data_for("c6i.xlarge", iommu="passthrough"))
    assert len(host.calls("systemd-run")) == reboots


@pytest.mark.parametrize(
    "text", ["plain", "größe", "--==BATCHGANG==--", "${Token[TOKEN.1]}", "{{resolve:ssm:a}}"]
)
def test_the_users_script_runs_after_ours_with_its_text_intact(tmp_path, text):
    data = data_for("c6i.xlarge", extra=f"#!/bin/bash\ncat <<'END'\n{text}\nEND\n")
    _, theirs = succeeds(Host(tmp_path), data)
    assert theirs.stdout == f"{text}\n"
    assert text == "plain" or data.count(text) == data_for("c6i.xlarge").count(text)


def test_a_cloud_config_goes_in_as_one():
    message = email.message_from_string(data_for("c6i.xlarge", extra="#cloud-config\npackages: []"))
    assert [part.get_content_type() for part in message.walk()] == [
        "multipart/mixed",
        "text/x-shellscript",
        "text/cloud-config",
    ]


@pytest.mark.parametrize(("setting", "deed"), [("terminate", "poweroff"), ("reboot", "reboot")])
@pytest.mark.parametrize("after_exit", [False, True])
def test_a_host_leaves_when_its_node_asks(tmp_path, setting, deed, after_exit):
    host = Host(tmp_path)
    succeeds(host, data_for("c6i.xlarge", bad_hosts=setting))
    host.reboot()
    assert [each.returncode for each in host.start_agent("batchgang-retire.conf")] == [0, 0]
    assert host.calls("systemctl")[-1] == "systemctl --no-block start batchgang-retire.path"
    assert not host.trigger("batchgang-retire")

    folder = tmp_path / RETIRE_PATH.lstrip("/")
    host.stand_in("docker", '[ "$1" != ps ] || echo task')
    host.stand_in(
        "systemctl", f'[ "$1" != stop ] || [ -e {folder}/now ] || echo late >>"$root/calls"'
    )
    host.write("calls", "")

    async def ask():
        asking = asyncio.create_task(ask_host_to_leave(str(folder), Retire(after_exit)))
        while not await asyncio.to_thread(host.trigger, "batchgang-retire"):
            assert not asking.done()
        return await asking

    assert asyncio.run(ask()) == ""
    stop = [] if after_exit else ["systemctl stop ecs"]
    calls = host.read("calls").splitlines()[1:]
    assert calls == [*stop, "docker wait task", "sleep 15", f"systemctl {deed}"]
    assert "hardware bad" in host.read("dev/console")


def test_a_host_leaves_even_if_docker_and_the_agent_are_broken(tmp_path):
    host = Host(tmp_path)
    succeeds(host, data_for("c6i.xlarge", bad_hosts="terminate"))
    host.stand_in("docker", "exit 1")
    host.stand_in("systemctl", '[ "$1" != stop ]')
    host.write(f"{RETIRE_PATH.lstrip('/')}/now", "")
    assert host.trigger("batchgang-retire")
    assert host.calls("systemctl")[-1] == "systemctl poweroff"


def test_hosts_that_are_kept_have_nothing_to_be_asked_with():
    assert "retire" not in data_for("c6i.xlarge") + data_for("c6i.xlarge", bad_hosts="keep")
