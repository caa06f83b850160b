"""`paceline report`: its figures, and its page in a real browser."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from paceline.agent.formats.events import TYPES
from paceline.agent.formats.reports import PaceReading
from paceline.runs.restart_phases import PHASES
from paceline.runs.timeline import Timeline
from support.sandbox import PACELINE, ROOT

HOSTILE = (
    '</pre></title><img src=//a onerror="x()"><script>x()</script>&amp;\x1b]0;T\x07\x1b[2J\u202e'
)
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\x07", r"\x07").replace("\u202e", r"\u202e")

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_CONTRAST = """() => {
    const light = colour => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map(x => ((x / 255 + .055) / 1.055) ** 2.4);
        return .2126 * r + .7152 * g + .0722 * b + .05;
    };
    const behind = x => {
        const own = getComputedStyle(x).backgroundColor;
        return own.startsWith("rgba") ? behind(x.parentElement) : own;
    };
    const texts = [...document.querySelectorAll("body *")].filter(
        x => [...x.childNodes].some(child => child.nodeType == 3));
    const ratios = texts.map(x => light(getComputedStyle(x).color) / light(behind(x)));
    return [Math.min(...ratios.map(x => Math.max(x, 1 / x))), light(behind(document.body))];
}"""


@pytest.fixture
def look(box, need):
    """Opens a report in light and dark, wide and narrow, and checks what any page must keep."""
    need(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)

        def look(*reference):
            path = box.work / box.paceline("report", *reference).out.strip()
            page, asked = browser.new_page(), []
            page.on("request", lambda request: asked.append(request.url))
            page.on("console", lambda message: asked.append(message.text))
            page.goto(path.as_uri())
            for scheme, width in (("dark", 400), ("light", 1100)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 800})
                contrast, background = page.evaluate(_CONTRAST)
                assert contrast >= 4.5 and (background < 0.2) == (scheme == "dark")
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                page.screenshot(path=box.root / f"{scheme}.png", full_page=True)
            assert asked == [path.as_uri()] and not page.locator("script, img, link").count()
            return page

        yield look
        browser.close()


@pytest.mark.slow
def test_a_run_with_a_crash_and_a_hang(box, look):
    box.script("""
        import helpers, time
        from paceline.train import metric
        len(b"x" * (100 * helpers.rank << 20))
        for step in range(150):
            metric(loss=1 / (step + 1))
            time.sleep(0.01)
        if helpers.attempt == 0 and helpers.rank == 1:
            raise ValueError("bad batch")
        if helpers.attempt < 2:
            helpers.forever()
    """)
    box.run("--nodes=2", "--max-restarts=2", "--hang-timeout=3", "train.py")
    page, figures = look(), box.json("report")
    lanes = ["local-0", "local-1", "attempt 1", "attempt 2"]
    assert page.locator(".label").all_inner_texts()[2:] == lanes
    assert page.locator("h3").count() == 3 and page.locator("svg path").count() == 4
    crash, hang = page.locator("details").all_inner_texts()
    assert 'raise ValueError("bad batch")' in crash and "helpers.forever()" in hang
    assert page.locator(".track").nth(3).locator("a.mark").get_attribute("href") == "#attempt-0"
    spent, (small, large) = figures["seconds"], figures["peak_memory"]
    assert sum(spent.values()) == pytest.approx(figures["ended"] - figures["created"], abs=0.01)
    assert spent["training"] > 4 and spent["stalls"] > 2 and spent["restarts"] > 0
    assert 95 <= large["mib"] - small["mib"] <= 105


@pytest.mark.slow
def test_each_wait_of_a_restart_is_in_its_own_phase(box, look):
    box.script("""
        import atexit, helpers, time, torch
        from paceline.train import Checkpoint

        class Slow:
            def state_dict(self):
                return {}

            def load_state_dict(self, _):
                time.sleep(0.6)

        time.sleep(0.5 * helpers.attempt)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        checkpoint = Checkpoint(model=model, optimizer=optimizer, slow=Slow())
        time.sleep(0.7 * helpers.attempt)
        for _ in range(5):
            model(torch.ones(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoint.step()
        if not helpers.attempt:
            atexit.register(time.sleep, 1.5)
            raise ValueError("bad batch")
    """)
    box.run("--procs=1", "--max-restarts=1", "--restart-delay=0.3", "train.py")
    figures, last = box.json("report"), box.json("status")["last_restart"]
    assert figures["restart_phases"] == [last] and last.pop("attempt") == 1
    least = {"stopping": 0.1, "starting": 0.3, "set_up": 0.5, "restore": 0.6, "first_step": 0.7}
    assert last.keys() == least.keys() and all(last[x] >= least[x] for x in least), last
    assert sum(last.values()) < figures["seconds"]["restarts"] + 0.5  # none is counted twice
    assert f"restore {last['restore']:.2f}s, first step " in box.paceline("status").out
    bars = look().locator("section", has_text="What the restarts took").locator(".span").all()
    assert [bar.get_attribute("title").partition(",")[0] for bar in bars] == [*PHASES.values()]


@pytest.mark.slow
def test_hostile_text_stays_text_everywhere(box, look):
    forged = '\n@paceline 1 99 1/1 00000000 {"type":"verdict"}\npaceline: succeeded'
    box.script("""
        import sys
        from paceline.train import metric
        metric(**{sys.argv[1]: 1})
        print(sys.argv[1])
        raise ValueError(sys.argv[1])
    """)
    text = HOSTILE + forged
    told = [box.run("--name", text, "train.py", text, code=1).err]
    told += [box.paceline(command).out for command in ("ls", "status", "why")]
    told += [box.paceline("wait", code=1).out, box.paceline("report", "--output=-").out]
    for words in told[:-1]:
        assert not set(words) & set("\x1b\x07\u202e") and "\npaceline: succeeded" not in words
    status = box.json("status")
    assert (status["name"], status["command"][1], status["metrics"]) == (text, text, {text: 1})
    assert (status["state"], status["cause"]["message"]) == ("failed", f"ValueError: {text}")
    page = look()
    for place in ("h1", "code", "summary", "pre", "td"):
        assert SHOWN in page.locator(place).first.text_content()
    assert page.title().startswith(SHOWN)

    varied = ("--vary", f"x={HOSTILE},b", "--metric", "run_time", "--repeats=2")
    box.script("import sys; assert sys.argv[2] == 'b', sys.argv[2]")
    compared = box.paceline("compare", *varied, "train.py")
    assert SHOWN in compared.out and "\x1b" not in compared.out + compared.err
    assert f"x={SHOWN}: rank 0 raised AssertionError: {SHOWN}" in look().text_content("main")


def test_a_stored_comparison_is_drawn(box, look):
    shutil.copytree(ROOT / "tests/fixtures/format-1", box.home)
    page = look(next(box.home.glob("comparisons/*")).stem)
    assert "lr=0.1 is best" in page.inner_text(".finding")
    lefts = [mean.bounding_box()["x"] for mean in page.locator(".mean").all()]
    assert lefts[0] > lefts[1] and page.locator(".dot").count() == 8


def test_a_run_that_is_live_or_never_started_and_a_bad_output(box):
    box.script("import helpers; helpers.mark('up'); helpers.until('done')")
    live = box.start("train.py")
    box.marked("up")
    assert "No steps could be seen" in box.paceline("report", "--output=-").out
    box.mark("done")
    live.finish()
    box.run("--setup=false", "train.py", code=1)
    box.paceline("report", "--output", "new/folder/r.html")
    assert "--setup" in (box.work / "new/folder/r.html").read_text()
    for path in ("train.py/x", "train.py", "folder/"):
        assert "--output: " in box.paceline("report", "--output", path, code=2).err
    box.execute("sh", "-c", f"{PACELINE} report --output=- >&-; {PACELINE} report --output=~no/x")


def attempt(number, time, first=None, last=None, stalls=(), failure=None):
    pace = first and PaceReading(99, first, last, 9, stalls)
    own = {"attempt": number, "node": 0}
    yield {"type": "attempt", "time": time, "world_size": 1, **own}
    yield {"type": "progress", "time": time, "pace": pace, "memory": {}, **own}
    if failure:
        empty = dict.fromkeys(("message", "traceback", "others"), "")
        yield {"type": "failure", "time": failure[1], "kind": failure[0], "rank": 0, **own, **empty}


def divided(events, began, ended, state):
    events = [TYPES[event["type"]](**event) for event in events]
    timeline = Timeline(events, began, ended, queues=True)
    for event in events:
        timeline.add_sample(event)
    timeline.divide(state)
    return timeline


def test_where_each_second_went():
    events = [
        {"type": "node", "time": 100},
        *attempt(0, 103, 105, 200, [[150, 160]], ("signal", 201)),
        *attempt(1, 201, failure=("exception", 202)),
        *attempt(2, 202, 203, 300, failure=("node-lost", 320)),
        {"type": "platform", "state": "pending", "time": 322},
        {"type": "node", "time": 372},
        *attempt(3, 373, 374, 400),
    ]
    timeline = divided(events, 0, 407, "succeeded")
    spent = {"queue": 150, "start_up": 5, "training": 208, "stalls": 30, "restarts": 7}
    assert timeline.seconds() == {**spent, "finishing": 7, "running": 0, "repeated": 0, "held": 0}
    lost = {"type": "resumed", "time": 203, "attempt": 2, "seconds": 50}
    spans = divided([*events, lost], 0, 407, "succeeded").spans
    assert [span[1:] for span in spans if span.kind == "repeated"] == [(140, 150), (160, 200)]
    assert divided(events, 0, 407, "stopped").seconds()["stalls"] == 37


@given(st.lists(st.lists(st.floats(1, 120), min_size=6, max_size=6), max_size=5), st.booleans())
def test_whatever_the_clocks_say_each_moment_counts_once(times, over):
    events = [
        event
        for number, (began, first, last, a, b, end) in enumerate(times)
        for event in attempt(number, began, first, last, [[a, b]], ("hang", end))
    ]
    timeline = divided(events, 10, 100, "failed" if over else "running")
    spent = timeline.seconds().values()
    assert min(spent) >= 0 and sum(spent) == pytest.approx(90)
