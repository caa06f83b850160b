"""For comparing a front end with the launcher that it stands in for."""

import argparse
import json
import re
import shutil

RECORD = """
    import json, os, sys
    with open(f"seen/{os.environ.get('RANK', 'alone')}", "w") as file:
        json.dump({"argv": sys.argv[1:], "module": bool(__spec__), **os.environ}, file)
"""
# The deliberate differences: see docs/launchers.md.
OUR_OWN = re.compile(
    r"PACELINE_|GLOO_SOCKET_IFNAME|TORCH_FR_BUFFER_SIZE|TORCHELASTIC_USE_AGENT_STORE"
    r"|TORCHINDUCTOR_CACHE_DIR"
)
CHOSEN = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")


def seen_by_workers(box, launcher, lines, chosen=()):
    """Each rank's arguments and variables, with a command line for each node. The script is t.py.

    `chosen`: the variables whose values are the launcher's to choose.
    """
    box.write("t.py", RECORD)
    (box.work / "seen").mkdir()
    commands = [[*launcher, *line.format(port=box.port).split()] for line in lines]
    for node in [box.background(*command) for command in commands]:
        node.finish()
    seen = {
        path.name: {
            key: "chosen" if key in chosen else value
            for key, value in json.loads(path.read_text()).items()
            if not OUR_OWN.match(key)
        }
        for path in (box.work / "seen").iterdir()
    }
    shutil.rmtree(box.work / "seen")
    return seen


def assert_same(ours, theirs):
    """Names only what differs, since the rest is the whole of the machine's environment."""
    assert ours and ours.keys() == theirs.keys()
    for rank in ours:
        both = {x: (ours[rank].get(x), theirs[rank].get(x)) for x in {*ours[rank], *theirs[rank]}}
        differing = {name: pair for name, pair in both.items() if pair[0] != pair[1]}
        assert not differing, f"rank {rank}, ours and theirs: {differing}"


def assert_takes_every_option(syntax, parser):
    """In each spelling, and with a value just where the launcher's own parser wants one."""
    actions = [x for x in parser._actions if not isinstance(x, argparse._HelpAction)]
    assert len(actions) > 20
    for action in actions:
        value = [] if action.nargs == 0 else ["value"]
        for flag in action.option_strings:
            flags = syntax.parse([flag, *value, "t.py", "--m", "-h"])
            assert flags.command == ("t.py", "--m", "-h"), flag
            assert [setting.value for setting in flags.given.values()] == (value or [True]), flag
