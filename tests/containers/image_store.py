"""A private image store for buildah and podman, which need no daemon and never ask a registry."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import package_settings

ROOT = Path(__file__).parents[2]
CPU, GPU = "containers/cpu.Dockerfile", "containers/gpu.Dockerfile"
PINS = dict(
    re.findall(r"^([\w-]+)==(\S+)$", (ROOT / "containers/scripts/versions.txt").read_text(), re.M)
)
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# crun refuses hybrid cgroups, and there may be no systemd.
_RUNTIME = ["--runtime=runc", "--cgroup-manager=cgroupfs"]
# The tools' own limits can be above the machine's.
_LIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]


def missing():
    """What a build needs and this machine lacks."""
    tools = ("apt-get", "buildah", "debootstrap", "podman", "runc", "unshare")
    lacking = [tool for tool in tools if not shutil.which(tool, path=_PATH)]
    if os.geteuid() != 0:
        return ["root", *lacking]
    if not lacking and subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        return ["the right to mount file systems"]
    return lacking


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)
    return folder


def stage(folder, requirements="", apt=""):
    """A build context with the user's extras, like the one that a deploy makes."""
    for part in ("containers", "runtime/batchgang_runtime"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    extras = {"requirements.txt": requirements, "apt-packages.txt": apt}
    write_files(folder / "containers/extras", extras)
    return folder


class ImageStore:
    def __init__(self):
        # Not pytest's folder: podman refuses a long path, and pytest keeps old runs.
        self._folder = Path(tempfile.mkdtemp(prefix="images-"))
        self.settings = package_settings.PackageSettings(self._folder)
        self._environ = {**os.environ, "PATH": _PATH}
        for driver in ("overlay", "vfs"):  # vfs is slow, but works on top of another overlay
            root = self._folder / driver
            self._store = ["--root", root / "images", "--runroot", root / "run"]
            self._store += ["--storage-driver", driver]
            if self._call("buildah", *self._store, "info").returncode == 0:
                break
        self.podman = ["podman", *self._store, "--tmpdir", self._folder / "podman"]
        self.podman += [*_RUNTIME, "--events-backend=none"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._call(*self.podman, "rm", "--all", "--force", "--time=0")
        self._call("buildah", *self._store, "rm", "--all")
        mounts = (line.split()[1] for line in Path("/proc/mounts").read_text().splitlines())
        for mount in sorted(mounts, reverse=True):
            if Path(mount).is_relative_to(self._folder):
                self._check("umount", mount)
        shutil.rmtree(self._folder)

    def bootstrap(self, name):
        """A base in place of a registry's."""
        with self.derive("scratch", name) as root:
            self._check("debootstrap", *package_settings.debootstrap_arguments(root))
            for unwanted in ("var/cache/apt/archives/*.deb", "etc/resolv.conf"):
                for file in root.glob(unwanted):
                    file.unlink()
            # As in every official image.
            (root / "etc/dpkg/dpkg.cfg.d/speed").write_text("force-unsafe-io\n")
        return name

    @contextlib.contextmanager
    def derive(self, base, name):
        """Yields the files of `base` to change, and saves them as `name`."""
        container = self._buildah("from", "--pull-never", base)
        yield Path(self._buildah("mount", container))
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self._buildah("config", "--env", f"PATH={path}", container)
        self._buildah("commit", "--quiet", "--rm", "--format=docker", container, name)

    def build(self, name, dockerfile, context, **arguments):
        built = self._build(name, dockerfile, context, **arguments)
        assert built.returncode == 0, built.stdout
        return name

    def refusal(self, dockerfile, context, **arguments):
        """What a build that must fail prints."""
        built = self._build("localhost/refused", dockerfile, context, **arguments)
        assert built.returncode != 0, built.stdout
        assert "Traceback" not in built.stdout
        return built.stdout

    def run_command(self, image, *options):
        return [*self.podman, "run", "--rm", "--pull=never", *_LIMITS, *options, image]

    def output(self, image, *command, options=()):
        return self._check(*self.run_command(image, "--network=none", *options), *command)

    def versions(self, image, *packages):
        code = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
        return self.output(image, "python", "-c", code, *packages).split()

    def inspect(self, image, template):
        return self._check(*self.podman, "image", "inspect", f"--format={template}", image)

    def _build(self, name, dockerfile, context, **arguments):
        """Returns the finished process, with all of its output in `stdout`."""
        options = ["--pull-never", "--format=docker"]  # Docker's format, as in a deploy
        # Not chroot, which exits without waiting for a step's last output.
        options += ["--isolation=oci", *_RUNTIME, *_LIMITS, "--network=host"]
        options += [f"--volume={here}:{there}:ro" for there, here in self.settings.mounts.items()]
        options += [f"--build-arg={key}={value}" for key, value in arguments.items()]
        options += ["--tag", name, "--file", context / dockerfile, context]
        return self._call("buildah", *self._store, "build", *options)

    def _buildah(self, *argv):
        return self._check("buildah", *self._store, *argv)

    def _check(self, *argv):
        done = self._call(*argv, stderr=subprocess.PIPE)
        assert done.returncode == 0, f"{argv}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def _call(self, *argv, stderr=subprocess.STDOUT):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        return subprocess.run(argv, env=self._environ, text=True, **streams)
