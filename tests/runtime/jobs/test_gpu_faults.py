"""NVML is asked when a rank dies. It is an imitation, whose GPUs the rank itself damages."""

import pytest

from support.fake_gpus import NVML
from support.gang import NO_CHECK, python

DAMAGED = """
import json, pathlib, time, types
class Gpus:
    def __len__(self): return 2
    def __getitem__(self, index):
        damage = pathlib.Path("damage")
        found = json.loads(damage.read_text()) if damage.exists() and index == 1 else {}
        time.sleep(found.get("takes_s", 0))
        return {"ecc": 0, "links": 12, **found}
GPUS = Gpus()
nvmlEventTypeXidCriticalError = 8
def nvmlEventSetCreate(): return []
def nvmlDeviceRegisterEvents(gpu, kinds, events): events.append(gpu)
def nvmlEventSetWait(events, timeout_ms):
    pathlib.Path("watched").touch()
    time.sleep(0.02)
    if "xid" not in GPUS[1] or 1 not in events: raise NVMLError(10, "Timeout")
    pathlib.Path("seen").touch()
    return types.SimpleNamespace(device=1, eventData=GPUS[1]["xid"])
"""
RANK = """
def await_file(name):
    while not os.path.exists(name): time.sleep(0.02)
await_file("watched")
with open("draft", "w") as file: file.write(sys.argv[1])
os.rename("draft", "damage")
if "xid" in sys.argv[1]: await_file("seen")
raise RuntimeError("CUDA error: unspecified launch failure")
"""


@pytest.mark.parametrize(
    ("damage", "code", "said"),
    [
        ("{}", 1, "NVML shows no fault in the GPUs of node 0"),
        ('{"ecc": 3}', 75, "GPU 1 has uncorrected ECC errors (3)"),
        ('{"error": [15, "GPU is lost"]}', 75, "GPU 1 is lost: it has fallen off the bus"),
        ('{"links": 10}', 75, "GPU 1 has 10 of 12 NVLinks up"),
        ('{"xid": 79}', 75, "GPU 1 reported Xid 79"),
        ('{"takes_s": 600}', 1, "NVML gave no answer in 5 s"),
    ],
)
def test_the_device_decides_whose_fault_a_cuda_error_is(gang, damage, code, said):
    gang.pretend_gpus(2)
    (gang.folder / "pynvml.py").write_text(NVML + DAMAGED)
    options = *NO_CHECK, "--procs", "1", "--grace", "0"
    run = gang.single(python(RANK, damage), *options, env={"PYTHONPATH": str(gang.folder)})
    assert run.wait() == code, run.output
    assert said in run.verdict
    assert "unspecified launch failure" in gang.report["summary"]
