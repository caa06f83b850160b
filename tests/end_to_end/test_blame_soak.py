"""Seeded faults of every kind in real processes. None may be blamed on the wrong rank."""

import json
import os
import random
import socket
from collections import Counter, defaultdict

import pytest

from support.hangs import INPUTS
from support.layouts import Layout, simulate

LAYOUTS = [Layout(*x) for x in [(6, 1, 1), (3, 2, 1), (2, 3, 1), (2, 1, 3), (3, 1, 2), (1, 2, 3)]]
IN_THE_PROGRAM = ("skip", "repeat", "swap", "size", "type", "fewer steps")
HANGS = ("stall", "loader stalls", "holds the GIL", "SIGSTOP", "never joins", "own port")
CRASHES = ("raises", "raises, then waits", "exits with 0", "SIGKILL", "SIGSEGV", "loader dies")
NATIVE = ("ecc-abort", "ecc-raised", "ecc-in-nccl", "memory", "assertion", "heap")
TIMEOUTS = ("timeout", "watchdog")
FAULTS = (*IN_THE_PROGRAM, *HANGS, *CRASHES, *NATIVE, *TIMEOUTS)


def draw(chance, fault, port):
    layout, rank = chance.choice(LAYOUTS), chance.randrange(6)
    programs = [layout.program(other) for other in range(6)]
    planted = fault if fault in IN_THE_PROGRAM else "stall"
    programs[rank] = layout.faulty_program(rank, planted, chance.randrange(100))
    # gloo lets a receive take fewer bytes than it asked for, and ignores their type.
    odd = [x for x in programs[rank] if x.dtype == "float64" or x.shape in ([48], [24], [96], [3])]
    is_harmless = simulate(layout, programs) is None or any(x.is_a_transfer for x in odd)
    if is_harmless or (fault == "own port" and rank == 0):  # rank 0 would listen on that port
        return draw(chance, fault, port)
    groups = {
        name: list(x) for name, x in layout.groups().items() if len(x) > 1 and name != "world"
    }
    calls = [
        [(x.name, x.group, *(x.shape or [1]), x.dtype or "float32", x.peer) for x in program]
        for program in programs
    ]
    like_nccl = fault == "watchdog" or chance.random() < 0.5
    plan = {"fault": fault, "rank": rank, "port": port, "like_nccl": like_nccl}
    return {**plan, "groups": groups, "programs": calls}


@pytest.mark.timeout(5400)
@pytest.mark.parametrize(
    ("count", "launches"),
    [
        pytest.param(len(FAULTS), 2, marks=pytest.mark.slow),
        pytest.param(int(os.environ.get("FAULTS", 1000)), 4, marks=pytest.mark.soak),
    ],
)
def test_no_fault_is_blamed_on_the_wrong_rank(box, count, launches):
    chance = random.Random(int(os.environ.get("SEED", 0)))
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        port = refusing.getsockname()[1]
        plans = [draw(chance, FAULTS[n % len(FAULTS)], port) for n in range(count)]
        chance.shuffle(plans)
        # A collective's own timeout is for jobs that have no --hang-timeout.
        timed = [plan for plan in plans if plan["fault"] not in TIMEOUTS]
        shares = [timed[n :: launches - 1] for n in range(launches - 1)]
        shares.append([plan for plan in plans if plan["fault"] in TIMEOUTS])
        launchers = []
        for n, share in enumerate(shares):
            for attempt, plan in enumerate(share):
                box.write(f"{n}/{attempt}.json", json.dumps(plan))
            options = ("--hang-timeout", 5) if n < launches - 1 else ()
            options += ("--procs", 6, "--max-restarts", len(share) - 1, "--restart-delay", 0)
            launchers.append(box.start(*options, INPUTS / "soak.py", n))
        for launcher in launchers:
            launcher.process.wait()

    results, wrong = defaultdict(Counter), []
    for launcher, share in zip(launchers, shares, strict=True):
        failures = box.json("report", launcher.run_id)["failures"]
        assert len(failures) == len(share), launcher.so_far()
        for plan, failure in zip(share, failures, strict=True):
            suspects = [suspect["rank"] for suspect in failure["suspects"]]
            result = "suspected" if plan["rank"] in suspects else "missed"
            if failure["rank"] is not None:
                result = "named" if failure["rank"] == plan["rank"] else "wrong"
            results[plan["fault"]][result] += 1
            if result in ("missed", "wrong"):
                wrong.append((launcher.run_id, plan["fault"], plan["rank"], result, failure))
    print("", *(f"{fault}: {dict(results[fault])}" for fault in FAULTS), sep="\n")
    print("In all:", dict(sum(results.values(), Counter())), *wrong, sep="\n")
    assert not [x for x in wrong if x[3] == "wrong"]
    assert len(wrong) <= count / 50
