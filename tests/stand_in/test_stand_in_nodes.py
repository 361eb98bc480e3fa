"""The stand-in starts and stops real nodes as Batch does."""

import json
from pathlib import Path

import psutil
import pytest

from support.gang import python, wait_until
from support.network import DEAD_END, namespaces_work

ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


def shell(text):
    return ["sh", "-c", text]


def first_line(aws, job, node):
    return wait_until(lambda: aws.lines(job, node), f"node {node} logs")[0]


def address(record):
    return record["container"]["networkInterfaces"][0]["privateIpv4Address"]


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_nodes_get_batchs_variables_and_their_own_folders(aws):
    aws.plan(main_node=1)
    show = "import json; print(json.dumps({**os.environ, 'cwd': os.getcwd()}), flush=True)"
    job = aws.submit(python(f"{show}; time.sleep(600)"), nodes=3, env={"OWN": "a b"})
    seen = [json.loads(first_line(aws, job, node)) for node in range(3)]
    main_address = address(aws.wait(job, "RUNNING", node=1))
    assert [each.get(ADDRESS) for each in seen] == [main_address, None, main_address]
    for node, each in enumerate(seen):
        assert each["AWS_BATCH_JOB_ID"] == f"{job}#{node}"
        assert each["AWS_BATCH_JOB_NODE_INDEX"] == str(node)
        assert each["AWS_BATCH_JOB_NUM_NODES"] == "3"
        assert each["AWS_BATCH_JOB_MAIN_NODE_INDEX"] == each["AWS_BATCH_JOB_ATTEMPT"] == "1"
        assert each["AWS_BATCH_JQ_NAME"] == "batchgang_fake_cpu"
        assert (each["BATCHGANG_FLEET"], each["OWN"]) == ("cpu", "a b")
        assert Path(each["BATCHGANG_SHARED_DIR"]).samefile(aws.shared)
        assert Path(each["BATCHGANG_SCRATCH_DIR"]).is_dir()
    assert len({each[name] for each in seen for name in ("cwd", "BATCHGANG_SCRATCH_DIR")}) == 6


def test_only_the_top_process_gets_sigterm_and_all_get_sigkill(aws):
    aws.plan(grace_s=2)
    below = "trap 'echo child got it' TERM; echo $$; while :; do sleep 0.1; done"
    top = "trap 'echo top got it >&2' TERM; sh -c \"$BELOW\" & while :; do wait; done"
    job = aws.submit(shell(top), nodes=1, env={"BELOW": below})
    pid = first_line(aws, job, 0)
    aws.client("batch").terminate_job(jobId=job, reason="enough")
    assert aws.wait(job)["attempts"][0]["container"]["exitCode"] == 137
    assert aws.lines(job, 0) == [pid, "top got it"]
    assert is_gone(pid)


def test_a_lost_host_gives_no_signal_and_no_exit_code(aws):
    job = aws.submit(shell("trap 'echo signalled; exit' TERM; echo $$; sleep 600 & wait"))
    pid = first_line(aws, job, 1)
    aws.lose_host(job, 1)
    child = aws.wait(job, node=1)
    assert child["statusReason"].startswith("Host EC2")
    assert "exitCode" not in child["container"]
    assert aws.lines(job, 1) == [pid]
    assert is_gone(pid)
    assert aws.describe(job)["status"] == "RUNNING"


def test_each_node_has_an_address_after_a_dead_end_and_reaches_aws(aws):
    if not namespaces_work():
        pytest.skip("needs Linux user namespaces, iproute2 and util-linux")
    code = """import boto3, json
from batchgang_runtime.system.network.interfaces import list_interfaces
boto3.client('s3').head_bucket(Bucket=os.environ['BATCHGANG_BUCKET'])
print(json.dumps([[each.name, each.address] for each in list_interfaces()]), flush=True)
time.sleep(600)"""
    job = aws.submit(python(code))
    addresses = [address(aws.wait(job, "RUNNING", node=node)) for node in (0, 1)]
    for node, own in enumerate(addresses):
        assert json.loads(first_line(aws, job, node))[1:] == [["ecs-eth0", DEAD_END], ["eth0", own]]
    assert addresses[0] != addresses[1]
    assert aws.calls(nodes=True) == {"s3:HeadBucket": 2}
    assert not aws.calls()


@pytest.mark.parametrize("namespaces", [True, False])
def test_two_gangs_of_the_real_runtime_run_side_by_side(aws, namespaces):
    aws.plan(namespaces=namespaces, main_node=1)
    # No gang can end before both have formed.
    meet = 'cd "$BATCHGANG_SHARED_DIR"; touch $GANG; until [ -e a -a -e b ]; do sleep 0.1; done'
    command = ["batchgang-node", "--check", "off", "--", *shell(meet)]
    for job in [aws.submit(command, env={"GANG": name}) for name in "ab"]:
        assert aws.wait(job)["status"] == "SUCCEEDED", aws.lines(job, 1)
        assert any("[verdict] SUCCEEDED" in line for line in aws.lines(job, 1))
