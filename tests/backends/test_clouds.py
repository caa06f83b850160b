"""OCI and SageMaker through their real SDKs, against stand-ins."""

import base64
import json
import os
import signal
import tarfile
import time

import pytest

from paceline.agent.formats.numbered_lines import LineNumberer
from paceline.agent.platforms import sagemaker as contract
from paceline.backends import reassembly
from paceline.backends.run_folder import RunFolder
from support import frameworks
from support.clouds import oci as oci_service
from support.clouds.sagemaker import ROLE, check
from support.clouds.service import LOST, THROTTLED, RefusalError, golden
from support.clusters import AT_HOME
from support.clusters.base import skip_without_the_vendors_data
from support.sandbox import PACELINE, wait_for

cluster = pytest.mark.cluster
OCI = ("--on", "oci", "--image", "iad.ocir.io/placeholder/train:1", *oci_service.SETTINGS)
AWS = ("--on", "sagemaker", "--image", "x", f"-orole={ROLE}", "-oinstance_type=ml.g5.12xlarge")
BROKEN = RefusalError(503, "ServiceUnavailable", "try again")


@pytest.fixture(autouse=True)
def offline(box):
    box.script(AT_HOME + "print(os.environ['RANK'], os.environ.get('N'), sys.argv[1:])")
    box.env.update(AWS_EC2_METADATA_DISABLED="true", HOME=str(box.root))


@pytest.fixture
def recordings():
    skip_without_the_vendors_data()


def dry(box, *options):
    return json.loads(box.run("--dry-run", "--json", *options, "train.py").out)


def shape(value):
    """The keys and fixed words of a request, without what is the job's own."""
    if isinstance(value, list):
        return [shape(item) for item in value]
    own = ("environmentVariables", "cmd", "entrypoint", "displayName", "jobId", "maximumRuntime")
    if isinstance(value, dict):
        return {k: "own" if k.startswith(own) else shape(v) for k, v in value.items()}
    return value


@pytest.mark.parametrize(("mode", "recording"), [("auto", "dtv2"), ("classic", "classic")])
def test_ocis_requests_are_those_of_oracles_library(box, recordings, mode, recording):
    options = ("--nodes", 2, "--time", "1h", f"-omode={mode}", "-olog=ocid1.log.oc1..placeholder")
    ours = shape(dry(box, *OCI, *options))
    theirs = shape([x["body"] for x in golden(f"ads_container_{recording}") if x["body"]])
    for run in ours[1:]:  # ours repeats the limit in each run
        run.get("jobConfigurationOverrideDetails", {}).pop("maximumRuntimeInMinutes", None)
    assert ours == theirs


def test_ocis_mounts_are_spelled_as_its_sdk_does(box):
    from oci.data_science import models

    options = ("--mount", "fss://ocid1.a/ocid1.b:/mnt/data", "--output-dir", "oci://b@n/p/q")
    share, bucket = dry(box, *OCI, *options)[0]["jobStorageMountConfigurationDetailsList"]
    for found, model in (
        (share, models.FileStorageMountConfigurationDetails()),
        (bucket, models.ObjectStorageMountConfigurationDetails()),
    ):
        assert found.keys() == set(model.attribute_map.values())
        assert found["storageType"] == model.storage_type
    assert (bucket["prefix"], share["destinationDirectoryName"]) == ("p/q/", "data")


def test_sagemakers_request_keeps_the_model_and_the_recorded_form(box, recordings):
    box.write("job.yaml", f"env: {{N: 2, LONG: {'x' * 600}, A.B: c}}")
    options = (
        "-f",
        "job.yaml",
        "--nodes",
        2,
        "-ospot=true",
        "--mount",
        "s3://lab/train:/data/train",
    )
    options += ("--output-dir", "s3://lab/out", "-ohp.lr=0.1", "--name", "é" * 200)
    (request,) = dry(box, *AWS, *options)
    check(request, golden("sagemaker_service_model_limits")["CreateTrainingJob"])
    recorded = golden("sagemaker_wire")[0]["body"]
    assert request.keys() == recorded.keys() - {"RetryStrategy", "Environment"}
    for key in ("RoleArn", "ResourceConfig", "HyperParameters", "EnableManagedSpotTraining"):
        assert request[key] == recorded[key]
    limits = request["StoppingCondition"]
    assert limits["MaxWaitTimeInSeconds"] >= limits["MaxRuntimeInSeconds"]


@pytest.mark.parametrize("on", [OCI, AWS], ids=["oci", "sagemaker"])
def test_no_request_holds_the_value_of_a_variable(box, on):
    box.env["KEY"] = "made-up-key"
    options = ("--secret", "KEY", "--env", "URL=me:made-up-key@host", "--env", "TOKEN=made-up-too")
    assert "made-up" not in json.dumps(dry(box, *on, *options))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (("--on", "oci"), "Add --image IMAGE -o project=OCID"),
        ((*OCI, "-oproject=mine"), "Give its OCID"),
        ((*OCI, "-omode=clasic"), "Did you mean 'classic'"),
        ((*OCI, "--gpus", 1), "-o shape"),
        ((*OCI, "--cpus", 1), "Flex"),
        ((*OCI, *(f"--mount=oci://a@b:/m{n}" for n in range(6))), "5 mounts"),
        (OCI, "oci setup config"),
        ((*AWS, "--nodes", "1:2"), "Give one number of nodes"),
        ((*AWS, "--grace", "5m"), "allows 120s"),
        ((*AWS, "--time", "29d"), "28 days"),
        ((*AWS, "--image", "x" * 256), "Shorten it"),
        ((*AWS, "-orole=trainer"), "whole ARN"),
        ((*AWS, f"-ohp.a={'x' * 2501}"), "2,500"),
        ((*AWS, "--output-dir", "/tmp"), "s3://BUCKET"),
        (AWS, "aws configure"),
        (("--on", "sagemaker-local", "--mount", "s3://a:/b"), "Give a local one"),
    ],
)
def test_refused_before_anything_is_made(box, call, said):
    env = {name: None for name in box.env if name.startswith(("AWS_", "OCI_"))}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{box.port}"
    assert said in box.refused("run", *call, "train.py", env=env)


@pytest.mark.parametrize(
    ("on", "module", "extra"), [(OCI, "oci", "oci"), (AWS, "boto3", "sagemaker")]
)
def test_a_missing_extra_and_a_dry_run_without_it(box, on, module, extra):
    box.install(module, "raise ImportError")
    assert f"pip install '.[{extra}]'" in box.refused("run", *on, "train.py")
    box.env["HIDDEN"] = "s3cr3t"
    assert "s3cr3t" not in json.dumps(dry(box, *on, "--secret", "HIDDEN"))


@pytest.mark.parametrize("case", ["two_hosts", "awkward_values", "eleven_hosts"])
def test_the_variables_and_arguments_are_the_toolkits(recordings, case, monkeypatch):
    recorded = golden("sagemaker_toolkit_cases")[case]
    config, saw = contract.Config(**recorded["input_config"]), recorded["script_saw"]
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    words = contract.arguments(config.hyperparameters)
    found = contract.variables(config, "/opt/ml", "/opt/ml/code", ["train.py", *words], 0, "demo-1")
    assert (words, found) == (saw["argv"], saw["env"])


def test_lines_that_never_arrive_are_told_of(tmp_path):
    lines = (
        LineNumberer(f"0.{0:014}")
        .number_lines(b"[0] a \n[0] b\n[0] \\x41\xff\r\n")
        .decode()
        .splitlines()
    )
    reassembly.add(RunFolder(tmp_path), enumerate([lines[2], lines[0].rstrip()]), final=False)
    (log,) = tmp_path.glob("*.log")
    assert log.read_bytes() == b"[0] a \n"
    reassembly.add(RunFolder(tmp_path), (), final=True)
    assert log.read_bytes().split(b"\n")[1:] == [
        b"[node!] (1 lines never reached the log service)",
        b"[0] \\x41\xff\r",
        b"",
    ]


def test_sagemaker_local_ranks_past_algo_9_and_channels(box, sagemaker_local):
    box.write("data/file", "rows")
    record = 'cd "$SM_MODEL_DIR"; cp "$SM_CHANNEL_TRAIN/file" $RANK-$SM_CURRENT_HOST; echo > same'
    options = ("--nodes", 11, "--mount", "data:/opt/ml/input/data/train", "--no-python")
    assert "several hosts wrote same" in sagemaker_local.run(*options, "sh", "-c", record).err
    with tarfile.open(box.work / "model.tar.gz") as archive:
        assert {"0-algo-1", "1-algo-10", "3-algo-2", "10-algo-9"} < set(archive.getnames())
        assert archive.extractfile("2-algo-11").read() == b"rows"


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_horovod_on_sagemaker_local(box, need, sagemaker_local, nodes):
    record = """
import json, os
with open(f"{os.environ['SM_MODEL_DIR']}/rank-{hvd.rank()}", "w") as file:
    json.dump([hvd.rank(), hvd.local_rank(), hvd.size(), total(1)], file)
"""
    box.script(frameworks.use(box, need, "horovod") + record)
    sagemaker_local.run("--nodes", nodes, "--procs", 2, "train.py")
    with tarfile.open(box.work / "model.tar.gz") as archive:
        found = [json.load(archive.extractfile(name)) for name in sorted(archive.getnames())]
    assert found == [[rank, rank % 2, nodes * 2, nodes * 2] for rank in range(nodes * 2)]


@cluster
def test_sagemakers_container(box, sagemaker):
    sagemaker.objects["s3://lab/train/rows"] = b"data"
    box.script("""
        import os, sys
        print(open("/opt/data/train/rows").read(), *map(os.getenv, sys.argv[1:4]), sys.argv[4:])
        raise ValueError("no good")
    """)
    options = ("--mount", "s3://lab/train:/opt/data/train", "-ohp.lr=1e-4", "train.py")
    result = sagemaker.run(*options, "SM_CHANNELS", "SM_MODEL_DIR", "PACELINE_OUTPUT_DIR", code=1)
    assert result.lines() == [
        """data ["train"] /opt/ml/model /opt/ml/checkpoints ['--lr', '0.0001']"""
    ]
    (failure,) = box.root.glob("*/algo-1/output/failure")
    assert failure.read_text() == "failed: rank 0: ValueError: no good"
    assert list(sagemaker.objects) == ["s3://lab/train/rows"], "the code and its secrets are gone"


@cluster
def test_sagemaker_never_makes_a_second_job(box, sagemaker):
    sagemaker.faults.update(CreateTrainingJob=[THROTTLED, LOST], FilterLogEvents=[BROKEN] * 6)
    assert sagemaker.run("train.py").lines() == ["0 None []"]
    assert len(sagemaker.jobs) == 1 and len(sagemaker.calls("CreateTrainingJob")) == 2


@cluster
def test_logs_that_cannot_be_read_do_not_prevent_a_stop(box, sagemaker):
    sagemaker.faults["FilterLogEvents"] = [RefusalError(400, "AccessDenied", "no logs")] * 999
    sagemaker.forced = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"}
    id = sagemaker.detach("train.py")
    assert "no logs" in box.json("status")["reason"]
    stopping = box.background(PACELINE, "stop", id)
    wait_for(lambda: sagemaker.calls("StopTrainingJob"))
    sagemaker.forced = {"TrainingJobStatus": "Stopped"}
    assert "stopped" in stopping.finish().out and not sagemaker.objects


@cluster
def test_sagemakers_refusals_and_states(box, sagemaker):
    assert "-o bucket" in box.refused("run", *sagemaker.on, "-obucket=absent", "train.py")
    sagemaker.faults["CreateTrainingJob"] = [RefusalError(400, "ResourceLimitExceeded", "0 of 1")]
    assert "more quota" in box.refused("run", *sagemaker.on, "train.py") and not sagemaker.objects
    spot = [{"Status": "Interrupted", "StartTime": 1}]
    sagemaker.forced = {"TrainingJobStatus": "Hibernating", "SecondaryStatusTransitions": spot}
    sagemaker.detach("train.py")
    status = box.json("status")
    assert status["exit_code"] is None and "Hibernating" in status["reason"]
    assert status["cause"]["kind"] == "preempted"
    sagemaker.forced = {"TrainingJobStatus": "Stopped", "SecondaryStatus": "MaxRuntimeExceeded"}
    assert "MaxRuntimeExceeded" in box.json("wait", code=143)["reason"]
    sagemaker.forced = {"TrainingJobStatus": "Failed", "FailureReason": "no such image"}
    assert "no such image" in sagemaker.run("train.py", code=1).err


@cluster
@pytest.mark.parametrize("name", ["sagemaker", "oci"])
def test_the_platform_stops_the_job(box, request, name):
    cloud = request.getfixturevalue(name)
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved')))"
    box.script(f"{AT_HOME}{handler}\nprint('ready'); helpers.forever()")
    launcher = cloud.start("--nodes", 2, "train.py")
    launcher.wait_for("ready", 2)
    if name == "oci":
        cloud.cancel_job_run(None, *cloud.runs, None)
    else:
        cloud.StopTrainingJob(None, {"TrainingJobName": next(iter(cloud.jobs))})
    assert launcher.finish(143).out.count("saved") == 2
    assert box.json("status")["state"] == "stopped"


@cluster
@pytest.mark.parametrize(
    ("sdk", "mode", "runs"), [("oci", "auto", 1), ("oci", "classic", 2), ("old_oci", "auto", 2)]
)
def test_ocis_modes_pass_variables_and_arguments_and_make_nothing_twice(
    box, request, sdk, mode, runs
):
    cloud = request.getfixturevalue(sdk)
    cloud.faults.update(create_job=[THROTTLED, LOST], create_job_artifact=[BROKEN, LOST])
    cloud.faults.update(create_job_run=[LOST, BROKEN], search_logs=[BROKEN] * 2)
    options = ("--nodes", 2, f"-omode={mode}", "--env", "N=2", "--env", f"BIG={'x' * 30_000}")
    result = cloud.run(*options, "train.py", "--lr", "1 2")
    assert [result.lines(rank) for rank in (0, 1)] == [[f"{n} 2 ['--lr', '1 2']"] for n in (0, 1)]
    assert (len(cloud.jobs), len(cloud.runs)) == (1, runs)


@cluster
@pytest.mark.parametrize("kind", ["none", "secret", "variable", "file"])
def test_an_artifact_with_secrets_goes_at_the_jobs_end(box, oci, kind):
    box.env["KEY"] = "made-up-key"
    box.write(".env" if kind == "file" else "notes", "KEY=made-up-key")
    options = {"secret": ["--secret=KEY"], "variable": ["--env=HF_TOKEN=made-up-token"]}
    oci.run(*options.get(kind, ()), "train.py")
    assert len(oci.jobs) == (kind == "none")
    assert box.paceline("logs").lines() == ["0 None []"]
    box.paceline("rm", box.json("status")["id"])
    assert len(oci.calls("delete_job")) == 1


@cluster
def test_a_refused_multi_node_job_names_classic(box, oci):
    oci.faults["create_job"] = [RefusalError(400, "InvalidParameter", "MULTI_NODE is unknown")]
    options = ("--nodes", 2, "--output-dir", "oci://a@b", "train.py")
    assert "-o mode=classic" in box.refused("run", *oci.on, *options)


@cluster
@pytest.mark.parametrize("how", ["refused", "interrupted"])
def test_classic_runs_that_were_made_are_cancelled(box, old_oci, how):
    third = (
        [RefusalError(400, "LimitExceeded", "no more GPUs")] if how == "refused" else [BROKEN] * 4
    )
    old_oci.faults["create_job_run"] = [None, None, *third]
    launcher = old_oci.start("--nodes", 5, "train.py")
    if how == "interrupted":
        wait_for(lambda: len(old_oci.faults["create_job_run"]) < 4)
        os.kill(launcher.pid, signal.SIGINT)
    result = launcher.finish(2 if how == "refused" else 130)
    assert how == "interrupted" or "no more GPUs" in result.err
    assert [run.get("cancelled") for run in old_oci.runs.values()] == [True, True]
    assert not list(box.home.glob("runs/*")) and not old_oci.jobs


@cluster
def test_a_classic_run_that_is_lost_takes_the_others_with_it(box, old_oci):
    box.script(AT_HOME + "print('ready'); helpers.forever()")
    launcher = old_oci.start("--nodes", 2, "train.py")
    launcher.wait_for("ready", 2)
    old_oci.nodes[1].signal(signal.SIGKILL)
    assert "is FAILED" in launcher.finish(1).err


@cluster
def test_ocis_sign_ins_and_an_unknown_state(box, oci):
    oci.forced = {"lifecycleState": "HIBERNATING", "lifecycleDetails": "asleep"}
    oci.detach("train.py")
    status = box.json("status")
    assert status["exit_code"] is None and "not know: asleep" in status["reason"]

    def token(name):
        claims = {"res_tenant": "t", "res_compartment": "c", "sub": name, "exp": time.time() + 9999}
        parts = ({"alg": "RS256"}, claims, {})
        text = ".".join(
            base64.urlsafe_b64encode(json.dumps(x).encode()).decode().strip("=") for x in parts
        )
        return text, box.write(name, text, box.root)

    session, path = token("session")
    oci.config.write_text(oci.config.read_text() + f"[short]\nsecurity_token_file={path}\n")
    oci.detach("-oprofile=short", "train.py")
    principal, path = token("principal")
    facts = {"VERSION": "2.2", "RPST": path, "PRIVATE_PEM": oci.key_file, "REGION": "us-ashburn-1"}
    box.env |= {f"OCI_RESOURCE_PRINCIPAL_{name}": str(value) for name, value in facts.items()}
    oci.detach("train.py")
    assert {f"ST${session}", f"ST${principal}"} < oci.key_ids
