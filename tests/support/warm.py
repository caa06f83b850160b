"""For the tests of warm start.

`base` is a harmless installed package that knows which process imported it, so that a test can
tell that a worker really was forked.
"""

import textwrap

FORKED = "\nimport os as _os; print('forked', base.IMPORTER != str(_os.getpid()))"


def install_base(box):
    box.install("base", "import os; IMPORTER = os.readlink('/proc/self')")


def script(box, text):
    install_base(box)
    box.script("import base\n" + textwrap.dedent(text).strip() + FORKED)


def launch(box, *arguments, procs=2, forked=True, **options):
    """The run, and each rank's lines less the last."""
    result = box.run("--procs", procs, *arguments, **options)
    seen = [result.lines(rank) for rank in range(procs)]
    assert [lines[-1] for lines in seen] == [f"forked {forked}"] * procs, result
    assert box.json("status")["warm"] == forked
    return result, [lines[:-1] for lines in seen]


def check(box, expected, left_out=None, arguments=()):
    """Cold, in a first launch and in a later one, the ranks print `expected`, with no redo."""
    assert launch(box, "--cold", "train.py", *arguments, forked=False)[1] == expected
    for _ in range(2):
        result, seen = launch(box, "train.py", *arguments)
        assert seen == expected and "redoing" not in result.err
    found = box.json("status")["left_out"]
    assert found.keys() == (left_out or {}).keys()
    for module, reason in (left_out or {}).items():
        assert reason in found[module] and found[module] in result.err


def redone(box, *arguments, **options):
    result, seen = launch(box, *arguments, forked=False, **options)
    status = box.json("status")
    assert "redoing the attempt cold" in result.err
    assert (status["attempts"], status["restarts"]) == (1, 0)
    return status["cold_reason"], seen


def alike(*lines):
    return [list(lines)] * 2


PRELOADED = (
    "import os; EARLY = lambda importer=os.readlink('/proc/self'): importer != str(os.getpid())\n"
)
BY_RANK = [["0"], ["1"]]
TRUE = alike("True")
READER = PRELOADED + "V = os.environ.get('MODE')"
