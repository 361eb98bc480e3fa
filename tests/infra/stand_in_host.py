"""A machine for user data to run on: a folder, and stand-ins for the commands that change a host.

The PATH holds nothing else but a few text tools, so the real commands cannot be reached.
"""

import email
import re
import shlex
import shutil
import subprocess
from pathlib import Path

_REAL = ["awk", "bash", "cat", "chmod", "cp", "grep", "install", "mkdir", "rm", "sed", "tail"]
_REAL += ["timeout", "touch", "tr"]
_STAND_INS = {
    "aws": '[ "$1" = ssm ] && cat "$root/description" || echo password',
    "docker": '[ "$1" != login ] || grep -qx password',
    "dnf": '[ "$3" != mdadm ] || cp "$root/mdadm" "$root/bin"',
    "grubby": 'echo "${2#--args=}" >"$root/kernel-arguments"',
    "lsblk": 'cat "$root/disks"',
    "mdadm": "",
    "mkfs.xfs": "",
    "mount": 'grep -q " $1 " "$root/etc/fstab" && echo "$1" >>"$root/mounted"',
    "mountpoint": 'grep -qsx "$2" "$root/mounted"',
    "sleep": "",
    "systemctl": "",
    "systemd-run": "",
    "udevadm": "",
}
_CMDLINE = "root=UUID=1 ro console=ttyS0"
DOCKER_OPTIONS = "--default-ulimit nofile=32768:65536"


class Host:
    def __init__(self, root, *, nvme_disks=0):
        self.root = root
        disks = [f"/dev/nvme{n}n1 Amazon EC2 NVMe Instance Storage" for n in range(nvme_disks + 1)]
        disks[nvme_disks // 2] = f"/dev/nvme{nvme_disks // 2}n1 Amazon Elastic Block Store"
        self.write("disks", "\n".join(disks) + "\n")
        self.write("proc/cmdline", _CMDLINE)
        self.write("dev/console", "")
        self.write("etc/fstab", "UUID=1 / xfs defaults 1 1\n")
        self.write("etc/sysconfig/docker", f'DAEMON_MAXFILES=1048576\nOPTIONS="{DOCKER_OPTIONS}"\n')
        for name, body in _STAND_INS.items():
            self.stand_in(name, body)
        for name in _REAL:
            (root / "bin" / name).symlink_to(shutil.which(name))
        (root / "bin/mdadm").rename(root / "mdadm")  # until dnf installs it

    def stand_in(self, name, body):
        log = f'root=$BATCHGANG_HOST_ROOT\necho "{name} $*" >>"$root/calls"'
        self.write(f"bin/{name}", f"#!{shutil.which('bash')}\n{log}\n{body}\n").chmod(0o755)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
        return file

    def read(self, path):
        file = self.root / path
        return file.read_text("utf-8") if file.exists() else ""

    def run(self, user_data):
        """As cloud-init does: every script in order, whatever became of the one before."""
        self.write("calls", "")
        results = []
        for part in email.message_from_string(user_data).get_payload():
            if part.get_content_type() == "text/x-shellscript":
                script = self.write("part", part.get_payload(decode=True).decode())
                results.append(self._call("bash", script))
        return results

    def start_agent(self, drop_in="batchgang-image.conf"):
        """Runs what systemd would before it, and what that leaves to systemd-run."""
        self.stand_in("systemd-run", 'while [[ $1 == --* ]]; do shift; done; "$@"')
        unit = self.read(f"etc/systemd/system/ecs.service.d/{drop_in}")
        lines = re.findall(r"(?m)^ExecStartPre=-(.*)$", unit.replace("$$", "$"))
        return [self._call(*shlex.split(line)) for line in lines]

    def trigger(self, name):
        """Starts that service if its path unit would. Returns whether it did."""
        paths = re.findall(r"(?m)^PathExists=(.*)$", self.read(f"etc/systemd/system/{name}.path"))
        if is_due := any(Path(each).exists() for each in paths):
            unit = self.read(f"etc/systemd/system/{name}.service")
            self._call("bash", *re.findall(r"(?m)^ExecStart=/bin/bash (.*)$", unit))
        return is_due

    def _call(self, program, *words):
        return subprocess.run(
            [self.root / "bin" / program, *words],
            env={"PATH": str(self.root / "bin"), "BATCHGANG_HOST_ROOT": str(self.root)},
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    def reboot(self, *, arguments_stick=True):
        shutil.rmtree(self.root / "run")
        added = self.read("kernel-arguments") if arguments_stick else ""
        self.write("proc/cmdline", f"{_CMDLINE} {added}")
        folders = [line.split()[1] for line in self.read("etc/fstab").splitlines() if line]
        self.write("mounted", "\n".join(folders) + "\n")

    def calls(self, command):
        return [line for line in self.read("calls").splitlines() if line.startswith(f"{command} ")]

    @property
    def agent_unit(self):
        return self.read("etc/systemd/system/ecs.service.d/batchgang.conf")

    @property
    def agent_may_start(self):
        (hold,) = re.findall(r"(?m)^ConditionPathExists=!/(.*)$", self.agent_unit)
        return not (self.root / hold).exists()
