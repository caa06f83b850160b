"""What differs from one cold start to the next differs between warm workers too."""

import sys

import pytest

from support.warm import PRELOADED, TRUE, alike, install_base, launch, script

SEED, CLOCK, ENTROPY = "seeds a generator", "reads the clock", "random value"
IMPORTS = "import copy, datetime, os, random, tempfile, threading, time, uuid\n"

VARYING = {
    "random.Random(time.time_ns()).random()": SEED,
    "random.Random(str(datetime.datetime.now())).random()": SEED,
    "random.Random(threading.get_native_id()).random()": SEED,
    "os.register_at_fork(before=int) or random.Random(os.getpid()).random()": SEED,
    "copy.deepcopy(random._inst).random()": SEED,
    "(state := random.getstate(), random.random(), random.setstate(state))[1]": SEED,
    "(own := random.Random(), own.random(), own.seed(1))[1]": ENTROPY,
    "os.getrandom(8)": ENTROPY,
    "open('/dev/urandom', 'rb').read(8)": ENTROPY,
    "uuid.uuid1()": ENTROPY,
    "tempfile.mktemp()": ENTROPY,
    "open('/proc/sys/kernel/random/uuid').readline().strip()": ENTROPY,
    "random.getstate()[1][1]": SEED,
    "time.time()": CLOCK,
    "time.perf_counter_ns()": CLOCK,
    "datetime.datetime.now()": CLOCK,
    "datetime.datetime.today()": CLOCK,
}
VARYING_IN_LIBRARIES = {
    "numpy.random.default_rng(time.time_ns()).random()": SEED,
    "numpy.random.Generator(numpy.random.Philox([1, threading.get_native_id()])).random()": SEED,
    "numpy.random.RandomState(time.time_ns() % 2**32).rand()": ENTROPY,
    "numpy.random.seed(time.time_ns() % 2**32) or numpy.random.rand()": "",
    "torch.Generator().manual_seed(time.time_ns()).initial_seed()": SEED,
    "torch.initial_seed()": SEED,
    "numpy.random.get_state()[1][1]": SEED,
    "torch.Generator().seed()": ENTROPY,
    "torch.manual_seed(time.time_ns()).initial_seed()": SEED,
}
CONSTANT = [
    "V = random.Random(1).random()",
    "V = random.Random('name').random()",
    "SEED = 2**40 + 1\nown = random.Random()\nown.seed(SEED)\nV = own.random()",
    "def make(seed=7):\n    return random.Random(seed)\nV = make().random(), make(seed=8).random()",
    "V = time.strftime('%Y'), time.gmtime(0), datetime.datetime(2000, 1, 1)",
    "import logging, subprocess\nlogging.makeLogRecord({})\nV = subprocess.call('true', timeout=9)",
]
CONSTANT_IN_LIBRARIES = [
    "V = numpy.random.default_rng(42).random(), numpy.random.default_rng([1, 2]).random()",
    "V = torch.rand(1, generator=torch.Generator().manual_seed(42)).item()",
]


def install_each(box, sources, head):
    """As one module each. Return their names."""
    for number, source in enumerate(sources):
        box.install(f"lib{number}", PRELOADED + head + source)
    return [f"lib{number}" for number in range(len(sources))]


def test_a_generator_seeded_by_the_clock_differs_by_rank_and_attempt(box):
    install_base(box)
    box.install("lib", "import random, time; generator = random.Random(time.time_ns())")
    box.script("""
        import base, lib, helpers
        print(lib.generator.random())
        helpers.mark(f"drawn{helpers.rank}")
        helpers.until("drawn0", "drawn1")
        assert helpers.attempt
    """)
    result = box.run("--procs", 2, "--max-restarts", 1, "train.py")
    assert len({*result.lines(0), *result.lines(1)}) == 4 and box.json("status")["warm"]


@pytest.mark.parametrize(
    ("varying", "constant", "head"),
    [
        (VARYING, CONSTANT, IMPORTS),
        pytest.param(
            VARYING_IN_LIBRARIES,
            CONSTANT_IN_LIBRARIES,
            IMPORTS + "import numpy.random, torch\n",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["standard", "numpy-and-torch"],
)
def test_only_the_modules_that_vary_are_left_out(box, varying, constant, head):
    names = install_each(box, [*constant, *(f"V = {x}" for x in varying)], head)
    kept, left_out = names[: len(constant)], names[len(constant) :]
    script(box, "\n".join(f"import {name}" for name in names) + "".join(
        f"\nprint({name}.EARLY(), {name}.V)" for name in names
    ))  # fmt: skip
    _, (first, second) = launch(box, "train.py")
    reasons = box.json("status")["left_out"]
    assert sorted(reasons) == sorted(left_out)
    for name, reason in zip(left_out, varying.values(), strict=True):
        assert reason in reasons[name]
    assert [a == b for a, b in zip(first, second, strict=True)] == [x in kept for x in names]
    code = "".join(f"import {name}; print(True, {name}.V)\n" for name in kept)
    assert first[: len(kept)] == box.execute(sys.executable, "-c", code).out.splitlines()


@pytest.mark.parametrize("seed", ["id(object())", "hash('name')"])
def test_a_seed_that_every_fork_would_repeat_makes_the_start_cold(box, seed):
    box.install("lib", f"import random\nseed = {seed}\ngenerator = random.Random(seed)")
    script(box, "import lib\nprint(lib.generator.random())")
    for _ in range(2):
        result, (first, second) = launch(box, "train.py", forked=False)
        assert first != second and "cold start: lib may seed a generator from id()" in result.err


def test_a_clock_that_a_library_only_keeps_for_later_works_and_can_be_pickled(box):
    box.install("lib", PRELOADED + IMPORTS + "CLOCKS = [time.time, datetime.datetime.now]")
    script(
        box,
        """
        import datetime, pickle, time, lib
        clocks = pickle.loads(pickle.dumps(lib.CLOCKS))
        print(lib.EARLY(), clocks == [time.time, datetime.datetime.now])
        print(lib.CLOCKS[0]() <= time.time(), lib.CLOCKS[1]() <= datetime.datetime.now())
        """,
    )
    assert launch(box, "train.py")[1] == alike("True True", "True True")


def test_a_log_counts_its_time_from_the_workers_start(box):
    box.install("lib", "import logging, time; time.sleep(0.1); open('imported', 'w').close()")
    script(
        box,
        """
        import logging, os, lib
        record = logging.makeLogRecord({})
        print(record.created - record.relativeCreated / 1000 > os.path.getmtime("imported"))
        """,
    )
    assert launch(box, "train.py")[1] == TRUE


@pytest.mark.parametrize(
    ("source", "imports", "is_preloaded"),
    [
        ("KEY = uuid.uuid4()", "deepspeed", True),
        ("KEY = uuid.uuid4()", "deepspeed, tracker", False),
        ("KEY = random.Random(uuid.uuid4().int).random()", "deepspeed", False),
        ("KEY = os.urandom(8)", "deepspeed", False),
    ],
)
def test_what_a_training_library_brings_along_may_make_a_uuid(box, source, imports, is_preloaded):
    box.install("tracker", IMPORTS + source)
    box.install("deepspeed", PRELOADED + "import tracker")
    script(box, f"import {imports}\nprint(deepspeed.EARLY())")
    assert launch(box, "train.py")[1] == alike(str(is_preloaded))
