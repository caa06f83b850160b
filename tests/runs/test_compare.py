"""`paceline compare`: its statistics in simulation, and the command on real runs."""

import json
import random
import signal

import pytest
from scipy import stats

from paceline.agent.formats.events import MetricValues
from paceline.runs.measuring import grid, inference
from paceline.runs.measuring.comparison import Comparison, Variant
from paceline.runs.metrics import measure, nature
from support.sandbox import PACELINE, wait_for

NOISES = {
    "normal": lambda chance, at: chance.gauss(0, 0.03),
    "unequal": lambda chance, at: chance.gauss(0, 0.03 if at else 0.1),
    "slow outliers": lambda chance, at: chance.gauss(0, 0.02) - 0.3 * (chance.random() < 0.05),
    "skewed": lambda chance, at: -chance.expovariate(1 / 0.03),
}


def winners(means, noise, trials=1500, repeats=None):
    """The share of comparisons that each variant wins, through the command's own rounds."""
    chance, won = random.Random(0), [0] * len(means)
    for _ in range(trials):
        variants = [Variant(settings={"v": str(at)}) for at in range(len(means))]
        fields = {"id": "", "name": "", "created": 0, "command": [], "metric": "m", "goal": "max"}
        comparison = Comparison(**fields, variants=variants)
        for round in comparison.rounds(repeats):
            for at, variant in enumerate(variants if round else ()):
                variant.values.append(means[at] * (1 + NOISES[noise](chance, at)))
        if (best := comparison.finding().best) is not None:
            won[best] += 1 / trials
    return won


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("means", [[1, 1], [1, 1, 1], [1, 1, 0.7, 0.7], [1] * 8], ids=len)
def test_a_false_winner_is_named_5_percent_of_the_time_at_most(means, noise):
    assert sum(winners(means, noise, 4000 // len(means))) <= 0.05


@pytest.mark.parametrize("means", [[1.1, 1], [1, 0.9], [1.1, 1, 1, 1]], ids=str)
def test_10_percent_under_3_percent_noise_is_found_95_percent_of_the_time(means):
    best, *others = winners(means, "normal", 1000)
    assert best >= 0.95 and not any(others)


@pytest.mark.parametrize("freedom", [1, 1.5, 3, 7.3, 40, 999])
def test_students_t(freedom):
    assert inference.student(0.97, freedom) == pytest.approx(stats.t.ppf(0.985, freedom), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "kind", "higher"),
    [
        ("train_samples_per_second", "throughput", True),
        ("tokens/s", "throughput", True),
        ("train_runtime", "run_time", False),
        ("step_ms", "run_time", False),
        ("eval/Loss", "quality", False),
        ("perplexity", "quality", False),
        ("eval_accuracy", "quality", True),
        ("answer_f1", "quality", True),
        ("total_flos", "bookkeeping", True),
        ("epoch", "bookkeeping", True),
        ("tokens/sec/gpu", "throughput", True),
        ("imgs_sec", "throughput", True),
        ("s/it", "run_time", False),
        ("seconds_per_step", "run_time", False),
        ("train/step_time", "run_time", False),
        ("walltime", "run_time", False),
        ("valLoss", "quality", False),
        ("loss1", "quality", False),
        ("cross_entropy", "quality", False),
        ("val_acc_epoch", "quality", True),
        ("eval/score", "quality", True),
    ],
)
def test_what_a_name_says(name, kind, higher):
    assert nature(name)[:2] == (kind, higher)


def test_a_rate_leaves_out_its_warm_up_and_a_loss_is_its_last_value():
    told = [{"samples_per_second": x, "loss": x} for x in (1.0, 100.0, 102.0, 60.0)]
    found = measure(MetricValues(values=values, step=0) for values in told)
    assert found == {"samples_per_second": 100, "loss": 60}


def test_a_variant_that_diverges_or_refuses_its_flags_has_failed(box):
    box.script("""
        import argparse
        from paceline.train import metric
        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=float)
        parser.add_argument("--lr", choices=["1", "9"])
        args = parser.parse_args()
        metric(loss=0)
        metric(loss=args.seed if args.lr == "1" else float("nan"))
    """)
    options = ("--vary=lr=x,1,9", "--metric=loss", "--seed-flag=seed", "--repeats=2", "train.py")
    refused, fine, diverged = json.loads(box.paceline("compare", "--json", *options).out)[
        "variants"
    ]
    assert "invalid choice: 'x'" in refused["failure"] and fine["values"] == [1, 2]
    assert diverged["failure"] == "it gave no finite loss"
    assert box.json("status", diverged["runs"][0])["metrics"] == {"loss": None}


@pytest.mark.parametrize(
    ("key", "value", "command"),
    [
        ("lr", "0.1", "--lr 0.1 --fast data --lr 0.1"),
        ("lr", "-1", "--lr=-1 --fast data --lr=-1"),
        ("fast", "without", "--lr 5 data --lr=6"),
        ("amp", "with", "--lr 5 --fast data --lr=6 --amp"),
        ("--name", "x", "--lr 5 --fast data --lr=6 --name x"),
        ("max-restarts", "2", "--lr 5 --fast data --lr=6"),
    ],
)
def test_where_a_varied_key_goes(key, value, command):
    flags = {"command": grid.Setting("t.py --lr 5 --fast data --lr=6 -- --lr", "")}
    assert (
        " ".join(grid.subject(flags, None, {key: value}).job.command) == f"t.py {command} -- --lr"
    )


SCRIPT = """
    import argparse, os
    from paceline.train import metric
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    lr = parser.parse_args().lr
    assert not os.listdir(os.environ["PACELINE_OUTPUT_DIR"])
    open(os.environ["PACELINE_OUTPUT_DIR"] + "/checkpoint", "w").close()
    first = not os.path.exists(f"cache-{lr}")
    open(f"cache-{lr}", "w").close()
    with open("order", "a") as file:
        print(lr, file=file)
    if lr > 1:
        raise OverflowError("diverged")
    metric(loss=1000 if first else abs(lr - 0.1), same=1)
"""


@pytest.mark.slow
def test_a_winner_a_failure_the_warm_up_and_the_order(box):
    box.script(SCRIPT)
    options = ("--vary", "lr=0.5,0.1,9", "--metric", "loss", "--output-dir", "out")
    found = box.json("compare", *options, "-f", box.write("job.yaml", "command: train.py"))
    assert found["best"] == {"lr": "0.1"} and found["goal"] == "min"
    assert [x["values"] for x in found["variants"]] == [[0.4] * 4, [0] * 4, []]
    assert found["variants"][2]["failure"] == "rank 0 raised OverflowError: diverged"
    order = (box.work / "order").read_text().split()
    assert order == ["0.5", "0.1", "9.0", *["0.1", "0.5", "0.5", "0.1"] * 2]
    assert box.json("report") == found
    box.paceline("rm", found["id"])
    assert box.json("ls") == [] and "no runs" in box.refused("report")


@pytest.mark.slow
def test_a_grid_of_options_and_variables_with_no_difference(box):
    box.script("""
        import os
        from paceline.train import metric
        metric(score=int(os.environ["WORLD_SIZE"]) + 0 * int(os.environ["A"] + os.environ["B"]))
    """)
    varied = ("--vary", "nodes=1,2", "--vary", "env.A=1,2", "--env", "B=1")
    out = box.paceline("compare", *varied, "--metric=score", "--repeats=2", "train.py").out
    assert out.split("\n")[1].split() == ["1", "1", "1", "1", "to", "1", "2", "-50.0%"]
    assert "No measurable difference among the best 2" in out


def test_a_diverged_metric_is_still_a_number(box):
    box.script("import random, paceline.train as t; t.metric(loss=random.uniform(-1, 1) * 1.7e308)")
    box.paceline("compare", "--vary=x=1,2", "--metric=loss", "--repeats=3", "train.py")
    assert "Infinity" not in box.paceline("report", "--json", "--output=r.html").out


def test_no_difference_says_how_small_a_one_would_have_shown():
    variants = [Variant(settings={"v": x}, values=[98, 100, 102, 100]) for x in "ab"]
    fields = {"id": "", "name": "", "created": 0, "command": [], "metric": "m", "goal": "max"}
    finding = Comparison(**fields, variants=variants).finding()
    needed = stats.t.ppf(0.99, 6) * (2 * 8 / 3 / 4) ** 0.5
    assert finding.best is None and f"more than {needed:.1f}% would have shown" in finding.sentence


@pytest.mark.parametrize("arguments", [(), ("--output_dir", "deep/er"), ("--output_dir=deep/er",)])
def test_an_unchanged_trainer_scripts_results(box, arguments):
    box.write("old/all_results.json", '{"eval_accuracy": 99}')
    for folder in ("results", "deep/er"):
        box.write(f"{folder}/predict_results.json", '{"merged_from_earlier": 1}')
    box.script("""
        import argparse, json, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--output_dir", default="results")
        parser.add_argument("--x", type=float)
        args = parser.parse_args()
        os.makedirs(args.output_dir, exist_ok=True)
        with open(f"{args.output_dir}/all_results.json", "w") as file:
            json.dump({"eval_accuracy": args.x, "merged_from_earlier": 1, "a": "b"}, file)
    """)
    options = ("--json", "--vary=x=1,2", "--metric=eval_accuracy", "--repeats=2")
    assert '"x": "2"' in box.paceline("compare", *options, "train.py", *arguments).out
    assert box.json("status")["metrics"] == {"eval_accuracy": 2}


@pytest.mark.slow
def test_an_unchanged_scripts_steps_less_its_slow_first_ones(box):
    box.script("""
        import sys, time, torch
        optimizer = torch.optim.SGD([torch.zeros(1)], 1)
        for step in range(24):
            if step == 1:
                time.sleep(0.5)
            optimizer.step()
            if step == 3:
                began = time.time()
            time.sleep(0.01)
        print(20 / (time.time() - began))
    """)
    own = float(box.run("train.py").lines()[0])
    status = box.json("status")
    assert status["steps"] == 24 and status["steps_per_second"] == pytest.approx(own, rel=0.4)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "nothing to compare"),
        (("--vary", "lr=1"), "two values or more"),
        (("--vary", "lr=1,,2"), "two values or more"),
        (("--vary", "procs=1,2", "--vary", "nproc-per-node=3,4"), "varied twice"),
        (("--vary", "strategy=ddp,fastddp"), "--vary strategy: 'fastddp' is no strategy"),
        (("--vary", "gpus=1,2"), "--vary gpus: local does not support"),
        ([f"--vary={key}=1,2" for key in "abcdefg"], "128 variants"),
    ],
)
def test_a_wrong_comparison_starts_nothing(box, arguments, said):
    box.script("")
    assert said in box.refused("compare", *arguments, "train.py")


def test_a_misspelt_metric_ends_it_after_the_warm_up(box):
    box.script(SCRIPT)
    result = box.paceline("compare", "--vary=lr=0,1", "--metric=los", "train.py", code=2)
    assert "Did you mean 'loss'?" in result.err and len(box.json("ls")) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_comparison_stops_its_runs(box, number):
    box.script("import helpers; helpers.mark('up'); helpers.forever()")
    comparing = box.background(PACELINE, "compare", "--vary=x=1,2", "train.py")
    box.marked("up")
    comparing.process.send_signal(number)
    assert "No variant was measured" in comparing.finish(130).out
    assert {run["state"] for run in box.json("ls")} == {"stopped"}
    wait_for(lambda: not box.processes())
