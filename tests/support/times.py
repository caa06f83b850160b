"""A pytest plugin that says where the time went, and which tests lacked the vendors' data."""

import os
from collections import Counter

import pytest

FILES_SHOWN = 15
_seconds, _cpu = Counter(), Counter()


def _cpu_so_far():
    """With that of the processes that have ended and were waited for."""
    return sum(os.times()[:4])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    item.cpu_before = _cpu_so_far()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    report.cpu = _cpu_so_far() - item.cpu_before
    item.cpu_before += report.cpu
    return report


def pytest_runtest_logreport(report):
    _seconds[report.nodeid] += report.duration
    _cpu[report.nodeid] += getattr(report, "cpu", 0)
    path = os.environ.get("PACELINE_TEST_TIMES")
    if path and report.when == "teardown" and not os.environ.get("PYTEST_XDIST_WORKER"):
        with open(path, "a") as file:
            test = report.nodeid
            print(f"{_seconds[test]:.1f} {_cpu[test]:.1f} {test}", file=file)


def pytest_terminal_summary(terminalreporter):
    by_file, cpu = Counter(), Counter()
    for test, seconds in _seconds.items():
        by_file[test.partition("::")[0]] += seconds
        cpu[test.partition("::")[0]] += _cpu[test]
    if len(by_file) > FILES_SHOWN:
        terminalreporter.section(f"{by_file.total():.0f} s in tests, {cpu.total():.0f} s of CPU")
        for file, seconds in by_file.most_common(FILES_SHOWN):
            terminalreporter.line(f"{seconds:6.0f} s {cpu[file]:6.0f} s of CPU  {file}")
    skipped = terminalreporter.stats.get("skipped", [])
    if without_data := sorted(x.nodeid for x in skipped if "PACELINE_TEST_DATA" in str(x.longrepr)):
        terminalreporter.section(
            f"{len(without_data)} tests were skipped for lack of vendors' data"
        )
        terminalreporter.line("\n".join(without_data))
