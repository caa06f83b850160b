"""Nodes on separate hosts, with the name and network troubles of real clusters."""

import pytest

REDUCE = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print(int(total), os.environ["MASTER_ADDR"], os.environ["GLOO_SOCKET_IFNAME"])
"""
AND_GO_ON = """
    import time
    while not total[0] == 0:
        total = torch.tensor([float(not os.path.exists("done"))])
        dist.all_reduce(total, dist.ReduceOp.MIN)
        time.sleep(0.05)
"""
END = "\n    dist.destroy_process_group()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("addresses", "coordinator"),
    [(("198.51.100.1", "198.51.100.2"), "head:29400"), (("fd00::1", "fd00::2"), "[fd00::1]:29400")],
    ids=["alias", "ipv6"],
)
def test_an_all_reduce_needs_no_setting(box, network, addresses, coordinator):
    box.script(REDUCE + END)
    # The first host's name and alias resolve to 127.0.1.1 there; the second's name not at all.
    first = network.add("one", addresses[0], "127.0.1.1 one head")
    second = network.add("two", addresses[1], f"{addresses[0]} head")
    options = ("--nodes", 2, "--coordinator", coordinator, "train.py")
    nodes = [box.node(*options, host=host.enter) for host in (second, first)]
    for rank, node in zip((1, 0), nodes, strict=True):
        assert node.finish().lines(rank) == [f"2 {addresses[0]} fabric"]


def test_the_users_interface_wins_and_an_open_port_is_warned_of(box, network):
    box.script(
        "import os; print(os.environ['GLOO_SOCKET_IFNAME'], os.getenv('NCCL_SOCKET_IFNAME'))"
    )
    hosts = [network.add(f"h{n}", f"198.51.100.{n}") for n in (1, 2)]
    env = {"GLOO_SOCKET_IFNAME": "decoy", "PACELINE_TOKEN": ""}
    options = ("--nodes", 2, "--coordinator", "198.51.100.1", "train.py")
    results = [n.finish() for n in [box.node(*options, host=h.enter, env=env) for h in hosts]]
    assert [result.lines(rank) for rank, result in enumerate(results)] == [["decoy None"]] * 2
    assert "open to the network with no token" in results[0].err


def test_the_ipv6_loopback(box, network):
    box.script("import os; print(os.environ['MASTER_ADDR'])")
    host = network.add("one", "198.51.100.1")
    options = ("--nodes", 2, "--coordinator", "[::1]:29400", "train.py")
    nodes = [box.node(*options, host=host.enter) for _ in range(2)]
    assert sorted(node.finish().out for node in nodes) == ["[0] ::1\n", "[1] ::1\n"]


@pytest.mark.slow
def test_a_partitioned_node_is_dropped_stops_its_workers_and_comes_back(box, network):
    box.script(REDUCE + AND_GO_ON + END)
    hosts = [network.add(f"h{n}", f"198.51.100.{n}") for n in (1, 2)]
    options = ("--nodes", "1:2", "--node-timeout", 4, "--coordinator", "198.51.100.1", "train.py")
    first, second = (box.node(*options, host=host.enter) for host in hosts)
    second.wait_for("[1] 2 ")
    alone = first.so_far().out.count("[0] 1 ")
    hosts[1].cut_off()
    first.wait_for("[0] 1 ", alone + 1)
    second.wait_for("lost the coordinator, which was silent")
    why = box.json("why", first.run_id)
    assert (why["kind"], why["node"]) == ("node-lost", 1) and "(h2)" in why["message"]
    hosts[1].reconnect()
    second.wait_for("[1] 2 ", 2)
    box.mark("done")
    first.finish()
    assert "[0] " not in second.finish().out, "it never trained by itself"


LISTENING = """
    import os, psutil, torch, torch.distributed as dist
    {before}
    for port in (os.environ["MASTER_PORT"], "{port}"):
        os.environ["MASTER_PORT"] = port
        dist.init_process_group("gloo")
        dist.barrier()
        found = psutil.Process().net_connections()
        print(*sorted({{x.laddr.ip for x in found if x.status == "LISTEN"}}))
        dist.barrier()
        dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "before"),
    [
        (("run", "--procs", 2), ""),
        (("run", "--cold", "--nodes", 2), "os.environ['USE_LIBUV'] = '0'"),
        (("torchrun", "--standalone"), "os.environ['MASTER_ADDR'] = 'localhost'"),
    ],
    ids=["one node", "local nodes", "by name"],
)
def test_the_workers_of_one_machine_listen_on_loopback_alone(box, launch, before):
    box.script(LISTENING.format(before=before, port=box.port))
    lines = box.paceline(*launch, "train.py").out.splitlines()
    assert {line.rpartition("] ")[2] for line in lines} == {"127.0.0.1"}


@pytest.mark.slow
def test_rank_0_may_call_itself_localhost_while_other_machines_take_part(box, network):
    own_name = "\n    import os; os.environ['MASTER_ADDR'] = os.environ['CALL']"
    box.script(own_name + REDUCE + END)
    hosts = [network.add(f"h{n}", f"198.51.100.{n}") for n in (1, 2)]
    options = ("--nodes", 2, "--coordinator", "198.51.100.1", "train.py")
    calls = zip(hosts, ("localhost", "198.51.100.1"), strict=True)
    nodes = [box.node(*options, host=host.enter, env={"CALL": call}) for host, call in calls]
    assert [node.finish().out[:6] for node in nodes] == ["[0] 2 ", "[1] 2 "]
