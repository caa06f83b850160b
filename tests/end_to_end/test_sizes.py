"""Large runs under a memory cap. `benchmarks/sizes.py` times the same."""

import shutil

import pytest

import sizes


@pytest.mark.soak
def test_a_gigabyte_a_100_mb_line_and_1000_attempts(box):
    try:
        agent, _ = sizes.flood(box.home, share=1)
        assert 5 < agent < 100
        assert sum(path.stat().st_size for path in box.home.glob("runs/*/node-0.log*")) > 1e9
        for command in (["why"], ["report", "--output=-"], ["logs"]):
            assert sizes.start(box.home, *command).wait() == 0
        assert box.paceline("why").out.count("raised ValueError: bad batch") == 999
        assert len(box.paceline("report", "--output=-").stdout) < 2e6
    finally:
        shutil.rmtree(box.home)


@pytest.mark.soak
def test_ten_days_are_read_under_the_memory_cap(box):
    sizes.write_days(box.home, 10)
    for command in (["status"], ["ls"], ["report", "--output=-"]):
        assert sizes.read_with_no_summary(box.home, *command)[0]
    assert box.json("status")["steps"] == 863_990
