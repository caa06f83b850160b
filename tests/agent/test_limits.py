"""Floods and shortages end in plain words, and lose nothing else."""

import resource
import subprocess
import sys

from support.sandbox import PACELINE


def test_too_few_file_descriptors(box):
    box.script("")
    shell = f"ulimit -n 128; exec {PACELINE} run --procs 32 train.py"
    result = box.execute("sh", "-c", shell, code=1)
    assert "Traceback" not in result.err
    for said in (result.err, box.paceline("why").out):
        assert "out of file descriptors: 32 workers need about" in said


def test_a_call_from_a_process_with_many_open_files(box, need):
    need(resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 2000, "a limit of 2000 open files")
    box.script("""
        import os, paceline, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
        files = [open(os.devnull) for _ in range(1100)]
        print(paceline.call(lambda: 7))
    """)
    assert "7" in box.execute(sys.executable, "train.py").out


def test_a_flood_of_metric_names_does_not_cost_the_exception(box):
    box.script("""
        from paceline.train import metric
        for number in range(100_000):
            metric(**{f"metric_{number}": 1})
        raise ValueError("bad batch")
    """)
    assert "metrics with new names are dropped" in box.run("train.py", code=1).err
    assert box.json("why")["message"] == "ValueError: bad batch"


def under_a_memory_cap(box, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))

    options = {"cwd": box.work, "env": box.env, "stdout": subprocess.DEVNULL, "preexec_fn": cap}
    subprocess.run([PACELINE, *map(str, arguments)], check=True, **options)


def test_many_ranks_unfinished_lines_fit_in_memory(box):
    wait_for_all = "touch $RANK; until [ $(ls | wc -l) -gt 12 ]; do sleep 0.1; done"
    text = f"head -c 12000000 /dev/zero; {wait_for_all}"
    under_a_memory_cap(box, "run", "--procs", 12, "--no-python", "sh", "-c", text)


def test_a_long_bar_fits_in_memory_as_json(box):
    box.script("import os\nfor _ in range(50): os.write(1, (b'\\r' + b'x' * 63) * 16384)")
    under_a_memory_cap(box, "run", "train.py")
    under_a_memory_cap(box, "logs", "--json")
