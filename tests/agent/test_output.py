"""Workers' output: whole, in order, labelled and complete."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.agent.formats import codec, events, records
from paceline.cli.screen import Screen
from support.sandbox import wait_for
from support.terminal import Terminal


def test_a_flood_loses_and_mixes_nothing(box):
    box.script("""
        import helpers, sys
        for number in range(30_000):
            print(number, str(helpers.rank) * (number % 200))
        print("x" * 5_000_000, file=sys.stderr)
    """)
    live = box.run("--procs", 3, "train.py")
    stored = box.paceline("logs")
    for rank in range(3):
        expected = [f"{number} {str(rank) * (number % 200)}" for number in range(30_000)]
        assert live.lines(rank) == expected
        assert [line for line in stored.lines(rank) if line[0] != "x"] == expected
        assert f"[{rank}] {'x' * 5_000_000}\n" in live.err


@pytest.mark.slow
def test_broken_bytes_and_unfinished_words_are_shown_and_stored(box):
    box.script(r"""
        import helpers, os
        os.write(1, b"\xe2")
        helpers.until("go")
        os.write(1, b"done\n\x00\xff\nlast")
        os.write(2, b"word")
    """)
    launcher = box.start("train.py")
    wait_for(lambda: launcher.so_far().stdout == b"[0] \xe2")
    box.mark("go")
    result = launcher.finish()
    assert result.stdout == b"[0] \xe2done\n[0] \x00\xff\n[0] last\n"
    assert b"[0] word\n" in result.stderr
    assert box.paceline("logs").stdout.replace(b"[0] word\n", b"", 1) == result.stdout
    assert "word" in box.paceline("logs").lines()
    first = json.loads(box.paceline("logs", "--json").out.splitlines()[0])
    assert first.items() >= {"rank": 0, "stream": "stdout", "text": r"\xe2done"}.items()


def test_a_line_stays_whole_when_another_rank_prints_in_its_middle(box):
    box.script("""
        import helpers
        if helpers.rank == 0:
            print("first half", end="")
            helpers.mark("half")
            helpers.until("other")
            print(", second half")
        else:
            helpers.until("half")
            print("other")
            helpers.mark("other")
    """)
    lines = box.run("--procs", 2, "train.py").out.splitlines()
    assert sorted(lines) == ["[0] first half, second half", "[1] other"]


def test_output_cannot_pass_for_an_event(box):
    verdict = {"type": "verdict", "time": 1.0, "state": "succeeded", "exit_code": 0, "reason": ""}
    forged = records.encode_event(1, verdict)
    box.script(f"import os; os.write(1, {forged + b'[1] x' + bytes([13]) + forged}); os._exit(3)")
    assert box.run("train.py", code=3).lines()[0] == forged.decode().strip()
    assert box.json("status")["state"] == "failed"


def test_show_ranks_hides_but_stores(box):
    box.script("print('hello')")
    assert box.run("--procs", 3, "--show-ranks", "1", "train.py").out == "[1] hello\n"
    assert box.paceline("logs", "--rank", "2").out == "[2] hello\n"


BAR = r"""
    import helpers, os, sys
    if helpers.rank == 0:
        sys.stderr.write("\r1%")
        helpers.until("one")
        sys.stderr.write("\r2%")
        helpers.until("three")
    else:
        helpers.until("two")
        print(sys.stdout.isatty(), sys.stdout.isatty() and os.get_terminal_size().columns)
"""


def test_a_bar_redraws_in_place_below_other_lines(box):
    box.script(BAR)
    terminal = Terminal(box, "--procs", "2", "train.py")
    wait_for(lambda: terminal.rows()[-1:] == ["[0] 1%"])
    above = terminal.rows()[:-1]
    box.mark("one")
    wait_for(lambda: terminal.rows() == [*above, "[0] 2%"])
    box.mark("two")
    wait_for(lambda: terminal.rows() == [*above, "[1] True 74", "[0] 2%"])
    box.mark("three")
    assert terminal.finish() == 0


def test_a_bar_shows_at_once_in_a_file_too(box):
    box.script(BAR)
    launcher = box.start("train.py")
    launcher.wait_for("\r[0] 1%")
    box.mark("one")
    launcher.wait_for("\r[0] 1%\r[0] 2%")
    box.mark("three")
    launcher.finish()


@pytest.mark.parametrize("start", [[], ["--cold"]])
def test_breakpoint_answers_on_a_terminal(box, start):
    box.install("base")
    box.script("import base\nbreakpoint()\nprint('went on')")
    terminal = Terminal(box, "--procs", "2", *start, "train.py")
    wait_for(lambda: "[1] went on" in terminal.rows() and terminal.rows()[-1] == "[0] (Pdb)")
    terminal.child.sendline("p 40 + 2")
    wait_for(lambda: terminal.rows()[-2:] == ["[0] 42", "[0] (Pdb)"])
    terminal.child.sendline("c")
    assert terminal.finish() == 0
    assert sum("went on" in row for row in terminal.rows()[-3:]) == 1
    assert box.json("status")["warm"] == (not start)


def test_ctrl_c_on_a_terminal(box):
    box.script("import helpers; print('ready'); helpers.forever()")
    terminal = Terminal(box, "train.py")
    wait_for(lambda: "[0] ready" in terminal.rows())
    terminal.child.sendintr()
    assert terminal.finish() == 130
    assert "stopped" in terminal.rows()[-1]


pieces = st.lists(st.sampled_from([b"a", b"\n", b"\xe2", b"[0] ", b"@paceline "])).map(b"".join)


@given(st.lists(st.tuples(st.sampled_from("012"), pieces)), st.integers(1, 50))
def test_any_interleaving_comes_out_as_each_ranks_own_lines(writes, size):
    log = b"".join(records.encode_output(rank, records.STDOUT, data) for rank, data in writes)
    shown = bytearray()
    screen, decoder = Screen(shown.extend, None, live=True), records.Decoder()
    for start in range(0, len(log), size):
        for output in decoder.feed(log[start : start + size]):
            screen.output(output.source, f"[{output.source}] ".encode(), output.data)
    screen.close()
    for rank in "012":
        written = b"".join(data for source, data in writes if source == rank)
        label = f"[{rank}] ".encode()
        lines = [line[4:] for line in bytes(shown).splitlines() if line.startswith(label)]
        assert lines == written.splitlines()


@given(st.text(max_size=30), st.integers(0, 400), st.randoms())
def test_events_survive_shuffled_and_repeated_parts_but_not_damage(text, repeat, random):
    event = events.Note(time=1, level="info", text=text * repeat)
    lines = records.encode_event(0, codec.to_json(event)).splitlines(keepends=True)
    assert max(map(len, lines)) < 4000
    mixed = random.sample(lines * 2, len(lines) * 2)
    assert list(records.Decoder().feed(b"".join(mixed))) == [event]
    decoder = records.Decoder()
    unknown = {"type": "x", "time": 2}
    damaged = b"".join(lines).replace(b"note", b"nope") + records.encode_event(1, unknown)
    assert list(decoder.feed(damaged)) == [events.Event(time=2)]
    assert decoder.gaps == 1
