"""Large runs under a memory cap. `benchmarks/sizes.py` times the same."""

import shutil

import pytest

import sizes


@pytest.mark.slow
def test_a_gigabyte_a_100_mb_line_and_1000_attempts(box):
    try:
        agent, _ = sizes.flood(box.home, share=1)
        assert 5 < agent < 100
        assert next(box.home.glob("runs/*/node-0.log")).stat().st_size > 1e9
        for command in (["why"], ["report", "--output=-"], ["logs"]):
            assert sizes.start(box.home, *command).wait() == 0
        assert box.paceline("why").out.count("raised ValueError: bad batch") == 999
        assert len(box.paceline("report", "--output=-").stdout) < 2e6
    finally:
        shutil.rmtree(box.home)
