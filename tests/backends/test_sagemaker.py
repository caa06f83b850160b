"""SageMaker's buckets, patches, logs and spot instances, through boto3."""

import contextlib
import json
import os
import re
import signal
import time
from base64 import b64encode

import pytest
from ruamel.yaml import YAML

from paceline.agent.formats.numbered_lines import LineNumberer
from support import minio
from support.clouds.sagemaker import ROLE, USUAL_BUCKET, check
from support.clouds.service import RefusalError, golden
from support.clusters import AT_HOME
from support.clusters.base import skip_without_the_vendors_data
from support.sandbox import ROOT, wait_for

cluster = pytest.mark.cluster
AWS = ("--on", "sagemaker", "--image", "x", f"-orole={ROLE}", "-oinstance_type=ml.p4d.24xlarge")
TRAIN = ("--mount", "s3://lab/data:/opt/ml/input/data/train")
RUNNING = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"}
SNIPPETS = dict(
    re.findall(r"(?ms)^```yaml\n# (\w+)\.yaml\n(.*?)^```", (ROOT / "docs/sagemaker.md").read_text())
)


@pytest.fixture(autouse=True)
def offline(box):
    box.script("print('trained')")
    for name in [name for name in box.env if name.startswith("AWS_")]:
        del box.env[name]
    box.env.update(AWS_EC2_METADATA_DISABLED="true", HOME=str(box.root))
    box.env.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{box.port}", AWS_DEFAULT_REGION="us-east-1")


def patched(box, text, *options):
    box.write("patch.yaml", text)
    result = box.run("--dry-run", "--json", *AWS, *options, "-opatch=patch.yaml", "train.py")
    return json.loads(result.out)[0]


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(any(holds(other, item) for other in whole) for item in part)
    return whole == part


@cluster
def test_a_guessed_bucket_that_is_a_strangers_gets_nothing(box, sagemaker):
    sagemaker.owners[USUAL_BUCKET] = "666666666666"
    said = box.refused("run", *sagemaker.on, "train.py")
    assert "another account" in said and "-o bucket" in said
    assert "another account" in box.paceline("doctor", *sagemaker.on, code=1).out
    assert not sagemaker.objects and not sagemaker.jobs
    sagemaker.forced = RUNNING
    sagemaker.detach("-obucket=lab", "train.py")
    assert sagemaker.objects, "a bucket that was named may be anyone's"


@cluster
def test_with_a_real_s3_the_code_is_encrypted_and_a_mount_has_no_siblings(box, need, sagemaker):
    need(minio.PROGRAM.exists(), "tests/testbeds/minio.sh")
    key = f"lab-key:{b64encode(os.urandom(32)).decode()}"
    with contextlib.closing(minio.Minio(box.root / "minio", MINIO_KMS_SECRET_KEY=key)) as server:
        sagemaker.use_minio(server)
        s3, bucket = server.client, {"Bucket": USUAL_BUCKET}
        s3.create_bucket(**bucket)
        for name in ("data/rows", "data-old/rows", "vocabulary.txt"):
            s3.put_object(**bucket, Key=name, Body=b"x")
        box.script("""
            import os
            print(*map(os.listdir, ["/opt/train", "/opt/words"]), os.environ["FI_PROVIDER"])
        """)
        options = [f"--mount=s3://{USUAL_BUCKET}/data:/opt/train", "-opatch=patch.yaml"]
        options += [f"--mount=s3://{USUAL_BUCKET}/vocabulary.txt:/opt/words", "train.py"]
        box.write("patch.yaml", "OutputDataConfig: {KmsKeyId: absent}")
        assert "AWS said" in box.refused("run", *sagemaker.on, *options) and not sagemaker.jobs

        box.write("patch.yaml", SNIPPETS["efa"] + "OutputDataConfig: {KmsKeyId: lab-key}")
        sagemaker.detach(*options)
        (code,) = s3.list_objects_v2(**bucket, Prefix="paceline/")["Contents"]
        stored = s3.head_object(**bucket, Key=code["Key"])
        assert stored["ServerSideEncryption"] == "aws:kms" and "lab-key" in stored["SSEKMSKeyId"]
        box.paceline("wait")
        assert box.paceline("logs").lines() == ["['rows'] ['vocabulary.txt'] efa"]
        assert s3.list_objects_v2(**bucket, Prefix="paceline/")["KeyCount"] == 0


@cluster
@pytest.mark.parametrize("is_locked", [False, True])
def test_a_bucket_with_versioning_keeps_no_upload_unless_it_must(box, need, sagemaker, is_locked):
    need(minio.PROGRAM.exists(), "tests/testbeds/minio.sh")
    with contextlib.closing(minio.Minio(box.root / "minio")) as server:
        sagemaker.use_minio(server)
        s3, bucket = server.client, {"Bucket": USUAL_BUCKET}
        s3.create_bucket(**bucket, ObjectLockEnabledForBucket=True)  # it includes versioning
        box.script("")
        sagemaker.detach("train.py")
        (code,) = s3.list_objects_v2(**bucket)["Contents"]
        upload = {**bucket, "Key": code["Key"]}
        s3.put_object(**upload, Body=b"as a retry would")
        if is_locked:
            s3.put_object_legal_hold(**upload, LegalHold={"Status": "ON"})
        box.paceline("wait")
        left = s3.list_object_versions(**bucket).keys() & {"Versions", "DeleteMarkers"}
        assert bool(left) == is_locked == (f"{code['Key']} stays" in box.paceline("logs").err)


@pytest.mark.parametrize("name", ["tags", "encryption", "fastfile", "fsx", "warm_pool", "efa"])
def test_the_manuals_patches(box, name):
    skip_without_the_vendors_data()
    request = patched(box, SNIPPETS[name], *TRAIN)
    assert holds(request, YAML(typ="safe").load(SNIPPETS[name]))
    check(request, golden("sagemaker_service_model_limits")["CreateTrainingJob"])
    ours, train, *_ = request["InputDataConfig"]
    assert ours["ChannelName"] == "paceline"
    assert train["DataSource"]["S3DataSource"]["S3Uri"] == "s3://lab/data/"


def test_the_code_is_a_file_whatever_the_other_channels_are(box):
    request = patched(box, "AlgorithmSpecification: {TrainingInputMode: Pipe}", *TRAIN)
    assert [channel.get("InputMode") for channel in request["InputDataConfig"]] == ["File", None]


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        ("[a]", "a patch must be a mapping"),
        ("tags: []", "no key tags. Did you mean 'Tags'?"),
        ("ResourceConfig: {KeepAlive: 1}", "KeepAlive. Did you mean 'KeepAlivePeriodInSeconds'"),
        ("KmsKeyId: k", "no key KmsKeyId. Did you mean 'OutputDataConfig.KmsKeyId'?"),
        ("Tags: [{Key: a, Valeu: b}]", "no key Tags[0].Valeu. Did you mean 'Value'?"),
        ("Tags: [{Key: a, Value: 7}]", "Tags[0].Value must be text"),
        ("Tags: {a: b}", "Tags must be a list"),
        ("InputDataConfig: [{ChannelName: tran, InputMode: File}]", "[2] lacks DataSource"),
        ("InputDataConfig: [{ChannelName: train, InputMode: Fastfile}]", "mean 'FastFile'?"),
        ("ResourceConfig: {KeepAlivePeriodInSeconds: 999999}", "InSeconds must be at most"),
        ("OutputDataConfig: {KmsKeyId: 'my key'}", "KmsKeyId must match"),
        ("TrainingJobName: mine", "Paceline sets TrainingJobName. Use --name"),
        ("ResourceConfig: {InstanceCount: 2}", "InstanceCount. Use --nodes"),
        (
            "ResourceConfig: {InstancePreferences: "
            "[{InstanceType: ml.m5.large, InstanceCount: 2}]}",
            "Use --nodes",
        ),
        ("AlgorithmSpecification: {ContainerArguments: [a]}", "sets AlgorithmSpecification.Cont"),
        ("CheckpointConfig: null", "sets CheckpointConfig.LocalPath"),
        ("InputDataConfig: null", "the channel 'paceline'"),
        ("InputDataConfig: [{ChannelName: paceline, InputMode: Pipe}]", "the channel 'paceline'"),
    ],
)
def test_a_wrong_patch_is_refused_in_a_dry_run(box, patch, said):
    box.write("patch.yaml", patch)
    line = box.refused("run", "--dry-run", *AWS, *TRAIN, "-opatch=patch.yaml", "train.py")
    assert "patch.yaml: " in line and said in line


def test_with_no_sdk_a_dry_run_says_that_the_patch_is_unchecked(box):
    box.install("botocore", "raise ImportError")
    box.write("patch.yaml", "Tagz: []")
    result = box.run("--dry-run", *AWS, "-opatch=patch.yaml", "train.py")
    assert "Tagz" in result.out and "not checked" in result.err


class Stream:
    """A node's lines, put straight into the log service."""

    def __init__(self, service, rank):
        self._log, self._name = service.log, f"{next(iter(service.jobs))}/algo-{rank + 1}-1"
        self._numberer, self._rank = LineNumberer(f"{rank}.{0:014}"), rank

    def write(self, text, age):
        line = self._numberer.number_lines(f"[{self._rank}] {text}\n".encode()).decode()
        times = {"time": time.time() - age, "due": 0}
        self._log.append({"id": os.urandom(8).hex(), "text": line, "stream": self._name, **times})


@cluster
def test_the_lines_of_an_instance_that_come_minutes_late_are_found(box, sagemaker):
    sagemaker.forced = RUNNING
    sagemaker.detach("--nodes", 2, "train.py")
    prompt, late = Stream(sagemaker, 0), Stream(sagemaker, 1)
    late.write("a", age=900)
    prompt.write("now", age=0)
    box.json("status")
    late.write("b", age=600)
    late.write("c", age=0)
    assert box.paceline("logs").lines(1) == ["a", "b", "c"]


@cluster
def test_a_long_log_arrives_though_no_listing_of_it_gets_to_its_end(box, sagemaker):
    sagemaker.forced = RUNNING
    sagemaker.detach("train.py")
    stream = Stream(sagemaker, 0)
    for number in range(200):
        stream.write(number, age=(200 - number) * 60)
    for _ in range(2):
        sagemaker.faults["FilterLogEvents"] = [None] * 3 + [
            RefusalError(400, "LimitExceeded", "")
        ] * 9
        lines = box.paceline("logs").lines()
    assert lines == list(map(str, range(200)))


@cluster
def test_a_job_whose_record_is_deleted_has_ended(box, sagemaker):
    sagemaker.forced = {"TrainingJobStatus": "Deleting"}
    sagemaker.detach("train.py")
    assert box.json("status")["state"] == "failed" and not sagemaker.objects

    sagemaker.forced = RUNNING
    sagemaker.detach("train.py")
    assert box.json("status")["exit_code"] is None
    sagemaker.jobs.clear()
    sagemaker.caller = "666666666666"
    assert box.json("status")["exit_code"] is None, "another account cannot see it"
    sagemaker.caller = ROLE.split(":")[4]
    assert box.json("status")["state"] == "failed" and not sagemaker.objects
    assert "deleted" in box.json("why")["message"]


@cluster
def test_after_a_restart_all_instances_have_what_the_first_has_saved(box, sagemaker):
    box.script("""
        import helpers, os
        os.chdir(os.environ["PACELINE_OUTPUT_DIR"])
        print(sorted(name for name in os.listdir() if name.startswith("saved")))
        if helpers.attempt == 0:
            if helpers.rank == 0:
                helpers.mark("saved")
                helpers.until("saved.sagemaker-uploaded")
            helpers.meet()
            helpers.forever() if helpers.rank else exit(1)
    """)
    result = sagemaker.run("--nodes", 2, "--max-restarts", 1, "train.py")
    assert result.lines(1) == ["[]", "['saved']"]
    assert not [uri for uri in sagemaker.checkpoints if "copies" in uri]


# It waits at the step that the file `limit` names, unless it is told to stop.
SPOT = f"""import torch, torch.distributed as dist
from paceline.train import Checkpoint
{AT_HOME}
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
data, optimizer = torch.randn(64, 4), torch.optim.Adam(model.parameters())
parallel = torch.nn.parallel.DistributedDataParallel(model)
torch.manual_seed(helpers.rank)
signal.signal(signal.SIGTERM, lambda *_: globals().update(stopping=True))
checkpoint = Checkpoint(model=parallel, optimizer=optimizer, every=5, keep=1, snapshots=False)
stopping, batches = False, checkpoint.batches(64, 8)
print("from", checkpoint.steps)
while checkpoint.steps < 40:
    print("at", checkpoint.steps, "as", os.getpid())
    while checkpoint.steps == int(open("limit").read() or checkpoint.steps) and not stopping:
        time.sleep(0.01)
    optimizer.zero_grad()
    parallel(data[next(iter(batches))]).square().mean().backward()
    optimizer.step()
    checkpoint.step()
print("ends with", model[2].weight.tolist())
dist.destroy_process_group()
"""


@cluster
def test_spot_training_on_two_instances_ends_as_an_unbroken_run(box, sagemaker):
    def train_to(step):
        box.write("limit", str(step))
        launcher.wait_for(f"[1] at {step} as")
        sagemaker.sync()

    box.script(SPOT)
    box.write("limit", "-1")
    expected = box.run("--procs", 2, "--env", f"MEETING={box.work}", "train.py").lines()[-1]
    box.write("limit", "7")
    launcher = sagemaker.start("--nodes", 2, "--max-restarts", 1, "-ospot=true", "train.py")
    train_to(7)

    # No later checkpoint gets to S3 whole, and with keep=1 each would displace the one that did.
    sagemaker.is_slow = lambda name: "__1_" in name
    train_to(22)
    os.kill(int(re.search(r"\[1\] at 22 as (\d+)", launcher.so_far().out)[1]), signal.SIGKILL)
    launcher.wait_for("[1] at 22 as", 2)
    sagemaker.sync()
    sagemaker.interrupt(warned=False)
    launcher.wait_for("[1] at 22 as", 3)

    sagemaker.interrupt(warned=True)
    box.write("limit", "-1")
    result = launcher.finish()
    starts = list(map(int, re.findall(r"\[1\] from (\d+)", result.out)))
    assert starts[:3] == [0, 20, 5] and starts[3:] in ([23], [25])
    assert result.lines(0)[-1] == result.lines(1)[-1] == expected
    assert "__1_0.distcp" in result.err and "is skipped" in result.err
    assert result.err.count("the spot instances were taken") == 2
    wait_for(lambda: not sagemaker.leftovers())
