"""Builds gpu.Dockerfile with the real CUDA build of torch and a real libfabric, and runs it.

It takes gigabytes, so pytest finds it only by name: `make test-gpu-image`. The base, AWS's
installer and the plugin are still imitations.
"""

import hashlib
import json
import re
import shutil
import subprocess

import pytest
from gpu_imitation import library, plugin_code
from image_store import GPU, PINS, stage, write_files

pytestmark = pytest.mark.timeout(5400)

LIBFABRIC = "libfabric1=2.6"
# With three equals signs, no CPU build that pip's settings offer can match.
BASE = """
FROM localhost/bare
COPY installer.tar.gz constraints.txt /given/
ENV PIP_CONSTRAINT=/given/constraints.txt
"""
# It notes whether each caller leads its session, as the check's process does and its forks do not.
DRIVER = """
#include <stdio.h>
#include <unistd.h>
static int note(void) {
    FILE *calls = fopen("/job/driver-calls", "a");
    fputs(getpid() == getsid(0) ? "leader\\n" : "fork\\n", calls);
    fclose(calls);
    return 100;
}
""" + "".join(
    f"int {name}() {{ return note(); }}\n"
    for name in ("cuInit", "cuDriverGetVersion", "cuGetProcAddress", "cuGetProcAddress_v2")
)


def run(*argv, **more):
    subprocess.run(argv, check=True, stdin=subprocess.DEVNULL, timeout=1200, **more)


def add_libfabric(efa, work):
    """conda-forge's library, as Debian's has no efa provider; and Debian's fi_info."""
    run("micromamba", "create", "-qy", "-p", work / "conda", "-c", "conda-forge", LIBFABRIC)
    (efa / "lib").mkdir(parents=True)
    for name in ("fabric", "efa", "ibverbs", "rdmacm", "nl-3", "nl-route-3", "atomic"):
        for file in (work / "conda/lib").glob(f"lib{name}.so.*"):
            shutil.copy(file, efa / "lib")
    run("apt-get", "-q", "download", "libfabric-bin", cwd=work)
    run("dpkg-deb", "--extract", *work.glob("libfabric-bin*.deb"), work / "debian")
    (efa / "bin").mkdir()
    shutil.copy(work / "debian/usr/bin/fi_info", efa / "bin")
    return efa / "lib/libfabric.so.1"


def make_installer(work, archive):
    unpacked = work / "aws-efa-installer"
    libfabric = add_libfabric(unpacked / "amazon/efa", work)
    hwloc = library(work / "libhwloc.so.15")  # only to link against: the recipe must bring it
    for name in ("libnccl-net.so", "libnccl-net-ofi.so"):
        library(unpacked / "amazon/ofi-nccl/lib" / name, plugin_code(10, 11, 12), libfabric, hwloc)
    write_files(unpacked, {"efa_installer.sh": "#!/bin/sh -e\ncp -r amazon /opt"})
    run("tar", "-czf", archive, "-C", work, unpacked.name)
    return hashlib.sha256(archive.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def image(store, request, tmp_path_factory):
    if lacking := [tool for tool in ("micromamba", "gcc") if not shutil.which(tool)]:
        pytest.fail(f"install {' and '.join(lacking)} first", pytrace=False)
    work, base, context = map(tmp_path_factory.mktemp, ("work", "base", "context"))
    checksum = make_installer(work, base / "installer.tar.gz")
    shutil.rmtree(work)
    request.getfixturevalue("bare_base")
    write_files(base, {"Dockerfile": BASE, "constraints.txt": f"torch==={PINS['torch']}\n"})
    return store.build(
        "localhost/real-gpu",
        GPU,
        stage(context),
        BASE_IMAGE=store.build("localhost/given", "Dockerfile", base),
        EFA_URL="file:///given/installer.tar.gz",
        EFA_SHA256=checksum,
    )


def test_the_self_test_passes_on_the_real_libraries(store, image):
    output = store.output(image, "python", "/opt/batchgang-scripts/self_test.py")
    print(output)
    assert [line.split()[0] for line in output.splitlines()] == ["ok"] * 7
    assert re.search(r"the one NCCL is 2\.29\.7, \S+/site-packages/nvidia/", output)
    assert re.search(r"libcudart\.so is \S+/site-packages/nvidia/", output)


def check_of_one_gpu(store, image, folder, *options):
    """The report of a node whose nvidia-smi lists a GPU that is not there."""
    write_files(folder, {"nvidia-smi": "#!/bin/sh\necho 'GPU 0: NVIDIA A10G (UUID: GPU-0)'"})
    mounts = [f"--volume={folder}:/job", f"--volume={folder}/nvidia-smi:/usr/bin/nvidia-smi"]
    container = store.run_command(image, "--network=none", "--workdir=/job", *mounts, *options)
    node = ["batchgang-node", "--report=report.json", "--", "true"]
    subprocess.run([*container, *node], stdin=subprocess.DEVNULL, timeout=1200)
    return json.loads((folder / "report.json").read_text())


def test_without_a_driver_the_check_says_so(store, image, tmp_path):
    report = check_of_one_gpu(store, image, tmp_path)
    assert (report["exit_code"], report["check"]["backend"]) == (78, "nccl")
    assert "(CUDA 13.0) cannot use GPU 0" in report["summary"]
    assert "no NVIDIA driver" in report["summary"]


def test_only_the_checks_forks_call_the_driver(store, image, tmp_path):
    """A process that has called it cannot fork one that uses a GPU."""
    driver = library(tmp_path / "libcuda.so.1", DRIVER)
    check_of_one_gpu(store, image, tmp_path, f"--volume={driver}:/usr/lib/libcuda.so.1")
    assert set((tmp_path / "driver-calls").read_text().split()) == {"fork"}
