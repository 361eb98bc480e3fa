"""Sick networks, in namespaces. Links are slow enough for a busy machine to fill them."""

import re

from support.gang import TRAIN, exit_codes


def start(gang, network, hosts, *options):
    where = {"address": network.address(0)}
    return [
        gang.node(index, len(hosts), TRAIN, *options, prefix=prefix, **where)
        for index, prefix in enumerate(hosts)
    ]


def test_two_slow_nodes_of_eight_are_named_and_nothing_trains(gang, network):
    hosts = [network.add_host(host, mbit=100) for host in range(8)]
    network.shape(2, sends=20, receives=20)
    network.shape(5, sends=100, receives=20)
    runs = start(gang, network, hosts, "--check-timeout", "120")
    assert exit_codes(runs) == [75] * 8, runs[0].output
    assert gang.blame == ("bad_node", 75, [(2, None), (5, None)])
    assert f"node 2 ({network.address(2)}) and node 5" in runs[0].verdict
    assert re.search("node 5 sends .*: only receiving is slow", runs[0].verdict)
    assert 0.0015 < gang.report["check"]["network_gb_s"] < 0.0027  # 20 Mbit/s is 0.0025
    assert not any("] training" in run.output for run in runs)


def test_a_blocked_path_between_two_children_is_named(gang, network):
    hosts = [network.add_host(host) for host in range(3)]
    network.block(1, 2)
    runs = start(gang, network, hosts)
    assert exit_codes(runs) == [75] * 3
    assert gang.blame == ("bad_node", 75, [(1, None), (2, None)])
    assert "TCP is blocked between node 1" in runs[0].verdict
