import subprocess

from batchgang_runtime.system.network.interfaces import Interface, nccl_choice
from support.gang import NO_CHECK, PRINT_ENVIRONMENT, SLEEP, TRAIN, exit_codes, script
from support.network import DEAD_END


def start(gang, network, hosts, command, *options, main=0, env=None):
    where = {"main": main, "address": network.address(main), "env": env}
    return [
        gang.node(index, len(hosts), command, *options, prefix=prefix, **where)
        for index, prefix in enumerate(hosts)
    ]


def test_gloo_connects_whatever_the_host_name_resolves_to(gang, network):
    hosts = [
        network.add_host(0, name_resolves_to="127.0.1.1"),
        network.add_host(1, name_resolves_to=DEAD_END, interface="ens5"),
        network.add_host(2, name_resolves_to=None),
    ]
    runs = start(gang, network, hosts, script("all_reduce.py"), *NO_CHECK, main=1)
    assert exit_codes(runs) == [0, 0, 0]
    assert all("sum 6" in run.output for run in runs)
    assert f"through ens5 ({network.address(1)})" in runs[1].output


def test_real_nccl_takes_the_dead_end_alone_and_the_right_interface_with_us(gang, network):
    hosts = [network.add_host(host) for host in range(2)]
    alone = gang.start([*hosts[0], *script("nccl_bootstrap.py")])
    assert alone.wait() == 0
    assert f"Using ecs-eth0:{DEAD_END}" in alone.output
    runs = start(gang, network, hosts, script("nccl_bootstrap.py"), *NO_CHECK)
    assert exit_codes(runs) == [0, 0]
    for host, run in enumerate(runs):
        assert f"Using eth0:{network.address(host)}" in run.output


def test_our_reading_of_a_users_nccl_filter_matches_real_nccl(gang, network):
    host = network.add_host(0)
    known = [Interface("lo", "127.0.0.1"), Interface("ecs-eth0", DEAD_END), Interface("eth0", "")]
    for setting in ["^docker0,lo", "^lo,docker,ecs", "eth", "=eth", "e", "^=lo,ecs", "ib,eth0"]:
        environ = {**gang.environ, "NCCL_SOCKET_IFNAME": setting, "NCCL_SOCKET_FAMILY": "AF_INET"}
        argv = [*host, *script("nccl_bootstrap.py")]
        log = subprocess.run(argv, env=environ, capture_output=True, text=True).stdout
        choice = nccl_choice(setting, known)
        assert (f"Using {choice.name}:" if choice else "no socket interface found") in log, setting


def test_the_users_own_setting_is_kept_with_a_warning_if_it_looks_wrong(gang, network):
    hosts = [network.add_host(host) for host in range(2)]
    env = {"NCCL_SOCKET_IFNAME": "^docker0,lo"}
    runs = start(gang, network, hosts, PRINT_ENVIRONMENT, *NO_CHECK, env=env)
    assert exit_codes(runs) == [0, 0]
    for run in runs:
        [seen] = run.environments
        assert (seen["NCCL_SOCKET_IFNAME"], seen["GLOO_SOCKET_IFNAME"]) == ("^docker0,lo", "eth0")
        assert seen["MASTER_ADDR"] == network.address(0)
        assert "NCCL_SOCKET_IFNAME=^docker0,lo selects ecs-eth0" in run.output


def test_the_check_fails_over_a_dead_end(gang, network):
    hosts = [network.add_host(host) for host in range(2)]
    env = {"GLOO_SOCKET_IFNAME": "ecs-eth0"}
    runs = start(gang, network, hosts, SLEEP, env=env)
    assert exit_codes(runs) == [75, 75]
    assert "GLOO_SOCKET_IFNAME" in runs[0].verdict
    assert "] up" not in runs[0].output


def test_the_check_runs_before_the_command_and_reads_a_shaped_link(gang, network):
    hosts = [
        network.add_host(0, name_resolves_to="127.0.1.1", mbit=100),
        network.add_host(1, name_resolves_to=DEAD_END, interface="ens5", mbit=100),
    ]
    runs = start(gang, network, hosts, TRAIN, "--min-bandwidth", "0.0001", main=1)
    assert exit_codes(runs) == [0, 0]
    assert runs[1].output.index("check passed") < runs[1].output.index("] training")
    check = gang.report["check"]
    assert (check["passed"], check["backend"], check["transport"]) == (True, "gloo", "tcp")
    # Wide enough for a busy machine, narrow enough to catch bits for bytes or a factor of two.
    assert 0.0070 < check["busbw_gb_s"] == check["network_gb_s"] < 0.0135
