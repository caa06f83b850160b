"""`paceline check`, and the examples that CI holds to their baselines with it."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from paceline.job import limits
from paceline.runs.measuring.checking import judge
from support.sandbox import ROOT

GOOD = {"accuracy": 0.9, "loss": 0.5, "samples_per_second": 1000, "train_runtime": 60, "epoch": 3}
JOB = "command: train.py --lr 0.1\ncheck: {run_time: off, train_runtime: 1.05}\n"


@pytest.fixture
def job(box):
    """Each run tells the next of the results that were queued, and at last the good ones."""
    box.write("job/train.py", """
        import json
        from paceline.train import metric
        queue = json.load(open("queue"))
        json.dump(queue[1:] or queue, open("queue", "w"))
        metric(**{name: value for name, value in queue[0].items() if value is not None})
    """)  # fmt: skip
    box.write("job/job.yaml", JOB)
    box.script("raise SystemExit('not the one beside the job file')")

    def check(*changes, code=0, options=()):
        box.write("queue", json.dumps([GOOD | change for change in (*changes, {})]))
        return box.json("check", "-f", "job/job.yaml", *options, code=code)

    check({"samples_per_second": 10}, options=["--record"])  # the median passes over it
    return check


def missed(outcome):
    return [line["metric"] for line in outcome["metrics"] if not line["passed"]]


def test_each_default_limit_on_both_of_its_sides():
    base = {**GOOD, "reward": -10, "run_time": 100}
    within = [0.892, 0.504, 951, 62.9, 0, -10.09, 104.9]
    beyond = [0.890, 0.506, 949, 63.1, 0, -10.11, 105.1]
    for values, passed in ((within, True), (beyond, False)):
        lines = judge(base, dict(zip(base, values, strict=True)), limits.read({}))
        assert [line.passed for line in lines] == [passed] * 6
    chosen = limits.read(
        {"quality": "0.5", "throughput": "off", "run-time": "2x", "epoch": "1.1", "loss": "0.9"}
    )
    lines = {line.metric: (line.at_least, line.limit) for line in judge(base, base, chosen)}
    assert lines["accuracy"] == (True, 0.45) and lines["run_time"] == (False, 200)
    assert lines["loss"] == (False, 0.55)
    assert lines["epoch"] == (False, pytest.approx(3.3)) and "samples_per_second" not in lines


@pytest.mark.slow
def test_worse_quality_and_a_missing_metric_fail_at_once_and_better_never_does(box, job):
    assert job({"accuracy": 1, "loss": 0, "samples_per_second": 1e6, "epoch": 0})["passed"]
    worse = job({"accuracy": 0.8, "samples_per_second": 1}, code=1, options=["--junit=out/r.xml"])
    assert missed(worse) == ["accuracy", "samples_per_second"] and len(worse["runs"]) == 1
    suite = ElementTree.parse(box.work / "out/r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "2")
    said = suite.find("testcase[@name='accuracy']/failure").get("message")
    assert said == "accuracy is 0.8, and must be at least 0.891, from a baseline of 0.9"
    assert missed(job({"samples_per_second": None}, code=1)) == ["samples_per_second"]
    assert job({"accuracy": 0.8}, options=["--limit", "quality=0.8"])["passed"]


@pytest.mark.slow
def test_a_timing_that_misses_is_measured_again(job):
    slow = {"samples_per_second": 900, "train_runtime": 70}
    assert len(job(slow)["runs"]) == 2
    assert missed(job(slow, {"accuracy": 0.1}, code=1)) == ["accuracy"]
    outcome = job(slow, slow, slow, code=1)
    assert missed(outcome) == ["samples_per_second", "train_runtime"] and len(outcome["runs"]) == 3


@pytest.mark.slow
def test_a_really_slowed_and_a_really_broken_run_fail(box):
    loop = "import time; from paceline.train import metric\nfor _ in range(3): metric(); {}"
    box.script(loop.format("pass"))
    box.write("job.yaml", "command: train.py")
    box.paceline("check", "-f", "job.yaml", "--record")
    box.script(loop.format("time.sleep(0.5)"))
    out = box.paceline("check", "-f", "job.yaml", code=1).out
    assert re.search(r"run_time .* FAILED", out) and "steps_per_second" not in out
    box.script(loop.format("1 / 0"))
    before = (box.work / "job.baseline.json").read_bytes()
    for more in ((), ("--record",)):
        out = box.paceline("check", "-f", "job.yaml", *more, code=1).out
        assert "the run failed: rank 0 raised ZeroDivisionError" in out
    assert (box.work / "job.baseline.json").read_bytes() == before


def test_a_changed_job_is_not_comparable_but_a_respelled_one_is(box, job):
    box.write("job/job.yaml", JOB.replace("0.1", "0.2") + "procs: 2")
    outcome = job(code=1)
    assert outcome["runs"] == [] and "changed (command, procs)" in outcome["problem"]
    box.write("job/v2/train.py", "")
    box.write("job/job.yaml", JOB.replace("train.py", "v2/train.py"))
    assert "changed (command)" in job(code=1)["problem"]
    respelled = JOB.replace("train.py --lr 0.1", "[python, train.py, --lr, 0.1]")
    box.write("job/job.yaml", respelled + "nodes: 1\nmax-restarts: 2\nname: other")
    shutil.copy(box.work / "queue", box.work / "job")
    box.paceline("check", "-f", "job.yaml", cwd=box.work / "job")


@pytest.mark.slow
def test_each_kind_of_hardware_has_its_own_baseline(box, job):
    box.env["CUDA_VISIBLE_DEVICES"] = "GPU-a"
    assert "no baseline for '1 x " in job(code=1)["problem"]
    job({"accuracy": 0.99}, options=["--record", "--repeats=1"])
    assert missed(job(code=1)) == ["accuracy"]
    box.env["CUDA_VISIBLE_DEVICES"] = ""
    assert job()["passed"]
    (box.work / "job/job.baseline.json").unlink()
    assert "no baseline" in job(code=1, options=["--junit=r.xml"])["problem"]
    assert ElementTree.parse(box.work / "r.xml").getroot().get("failures") == "1"


@pytest.mark.parametrize(
    ("baseline", "arguments", "said"),
    [
        ("<<<<<<< HEAD", ["--record"], "job.baseline.json:1: not valid JSON"),
        ('{"format": 2}', [], "Upgrade"),
        ('{"format": 1, "hardware": {"a": {"job": {}, "metrics": {"x": NaN}}}}', [], "a.metrics.x"),
        ("[]", [], "not a baseline"),
        (None, ["--limit", "quality=95%"], "--limit: quality is '95%'"),
        (None, ["--limit", "run_time=0.9"], "Give 1 or more"),
        (None, ["--junit", "."], "--junit: cannot write"),
        (None, ["--junit", "job.yaml"], "holds something else"),
        (None, ["--record", "--junit", "job.baseline.json"], "the baseline's file"),
    ],
)
def test_a_wrong_check_starts_nothing(box, baseline, arguments, said):
    box.script("")
    box.write("job.yaml", "command: train.py")
    if baseline:
        box.write("job.baseline.json", baseline)
    assert said in box.refused("check", "-f", "job.yaml", "--junit=r.xml", *arguments)
    if "--junit" not in arguments:
        assert 'failures="1"' in (box.work / "r.xml").read_text()


@pytest.mark.parametrize("example", ["clip_roberta", "bridgetower"])
def test_an_examples_readme_shows_its_job_file(example):
    folder = ROOT / "examples" / example
    shown = f"```yaml\n{(folder / 'job.yaml').read_text()}```"
    assert shown in (folder / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "example", ["clip_roberta", pytest.param("bridgetower", marks=pytest.mark.soak)]
)
def test_an_example_holds_its_baseline(box, example):
    found = box.json("check", "-f", f"examples/{example}/job.yaml", cwd=ROOT, timeout=550)
    (line,) = found["metrics"]
    assert line["metric"] == "retrieval_accuracy" and line["value"] >= line["limit"] > 0.8


@pytest.mark.soak
def test_the_examples_load_pretrained_models_and_a_folder_of_pairs(box):
    """The models are small ones that the examples have just saved, not those of the hub."""
    from PIL import Image

    (box.work / "pairs").mkdir()
    for number in range(20):
        colour = ("red", "blue")[number % 2]
        Image.new("RGB", (30, 20), colour).save(box.work / f"pairs/{number}.JPG")
        box.write(f"pairs/{number}.txt", f"\ufeffa {colour} card\r\n")

    def train(example, *more):
        script = ROOT / "examples" / example / "train.py"
        options = ("--procs=2", "--strategy=fsdp", "--output-dir", example + "-2" * bool(more))
        out = box.run(*options, script, "--pairs=pairs", "--steps=30", "--batch-size=8", *more).out
        assert "retrieval accuracy 1.0000 among 2 captions" in out

    train("bridgetower")
    train("bridgetower", "--pretrained", "--model=bridgetower/model")
    train("clip_roberta")
    split = """if True:
        from transformers import AutoModel, AutoTokenizer
        model = AutoModel.from_pretrained("clip_roberta/model")
        model.vision_model.save_pretrained("vision")
        model.text_model.save_pretrained("text")
        AutoTokenizer.from_pretrained("clip_roberta/model").save_pretrained("text")
    """
    box.run(box.script(split))
    train("clip_roberta", "--pretrained", "--vision-model=vision", "--text-model=text", "--lr=1e-3")
