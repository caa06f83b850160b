"""The Flyte task type, under the real `pyflyte-execute` and with MinIO as Flyte's store."""

import json
import re
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest

from support.clouds.service import golden
from support.clusters.base import skip_without_the_vendors_data
from support.flyte_cluster import BUCKET, Attempt
from support.sandbox import BIN, Sandbox, wait_for

TASKS = Path(__file__).with_name("flyte_tasks.py")
SERIALISE = """
import collections, json, demo, flytekit
from flytekit.configuration import ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable
from google.protobuf.json_format import MessageToDict
image = ImageConfig.auto(img_name="example.invalid/train:1")
settings = SerializationSettings(image, "p", "d", "v1")
print(json.dumps({
    name: MessageToDict(get_serializable(collections.OrderedDict(), settings, task)
                        .template.to_flyte_idl())
    for name, task in vars(demo).items() if isinstance(task, flytekit.PythonFunctionTask)}))
"""


def keep_to_itself(box):
    box.env.update(HOME=str(box.root), DO_NOT_TRACK="1", AWS_EC2_METADATA_DISABLED="true")
    shutil.copy(TASKS, box.work / "demo.py")


def serialised(box):
    return json.loads(box.execute(sys.executable, "-c", SERIALISE).out.splitlines()[-1])


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("templates"))
    keep_to_itself(box)
    return serialised(box)


@pytest.fixture
def attempt(box, minio, templates):
    keep_to_itself(box)
    return lambda name, number=0, **inputs: Attempt(box, minio, templates[name], inputs, number)


def integer(outcome):
    assert outcome.state == "succeeded", outcome
    return outcome.outputs["o0"].scalar.primitive.integer


def ends_or_says(pod, text):
    wait_for(lambda: pod.process.poll() is not None or text in pod.so_far().err, repr(text))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elastic_one_node", "elastic_two_nodes", "elastic_range"])
def test_a_task_is_serialised_as_flytekits_own(templates, name):
    skip_without_the_vendors_data()
    ours, theirs = templates[name], golden("flytekit_tasks")[name]
    custom = {key: value for key, value in theirs.get("custom", {}).items() if key != "runPolicy"}
    assert (ours["type"], ours["taskTypeVersion"]) == (theirs["type"], 1)
    assert ours.get("custom", {}) == custom
    assert ours["container"]["args"] == theirs["k8sPod"]["podSpec"]["containers"][0]["args"]
    assert ours["extendedResources"]["sharedMemory"]["mountPath"] == "/dev/shm"


@pytest.mark.slow
def test_the_pod_gets_the_grace_and_keeps_the_users_template(box):
    keep_to_itself(box)
    box.write(
        "demo.py",
        """
        from flytekit import PodTemplate, task
        from kubernetes.client import V1Container, V1PodSpec, V1VolumeMount
        from paceline.flyte import Distributed

        mount = V1VolumeMount(name="mine", mount_path="/dev/shm")
        container = V1Container(name="primary", volume_mounts=[mount])
        mine = PodTemplate(V1PodSpec(containers=[container], termination_grace_period_seconds=50))

        @task(task_config=Distributed(grace="2m"), shared_memory=False)
        def bare(): ...

        @task(task_config=Distributed(nodes=2, grace=600), pod_template=mine)
        def longer(): ...

        @task(task_config=Distributed(nodes=2, grace=1), pod_template=mine)
        def shorter(): ...
        """,
    )
    found = serialised(box)
    pods = {name: template["k8sPod"]["podSpec"] for name, template in found.items()}
    periods = {name: pod["terminationGracePeriodSeconds"] for name, pod in pods.items()}
    assert periods == {"bare": 130, "longer": 610, "shorter": 50}
    assert pods["longer"]["containers"][0]["volumeMounts"][0]["name"] == "mine"
    # flyteplugins, flytek8s/pod_helper.go, ApplySharedMemory: a second mount there is an error.
    assert "sharedMemory" not in str(found)


@pytest.mark.slow
def test_a_local_workflow(box):
    keep_to_itself(box)
    flow = (BIN / "pyflyte", "run", box.work / "demo.py", "flow", "--n", 4)
    assert box.execute(*flow, cwd=box.root).out.split()[-1] == "9"


@pytest.mark.slow
def test_the_task_takes_the_options_of_resuming_and_restarting():
    from paceline.flyte import Distributed

    options = {"resume": True, "save_every": "1m", "restart_delay": 2, "health_check": "true"}
    job = Distributed(start_timeout="2m", **options)._job()._spec
    assert (job.resume, job.save_every, job.restart_delay, job.start_timeout) == (True, 60, 2, 120)
    with pytest.raises(TypeError, match="hold"):
        Distributed(hold="1m")


def test_an_output_dir_in_a_bucket_is_refused_where_the_task_is_written():
    from paceline import UsageError
    from paceline.flyte import Distributed

    with pytest.raises(UsageError, match=r"output_dir.*volume"):
        Distributed(output_dir="s3://bucket/runs")


@pytest.mark.cluster
def test_no_pod_ends_before_the_outputs_are_stored(box, attempt):
    task = attempt("slow_output").start(0, 1)
    task.pods[0].wait_for("storing")
    ends_or_says(task.pods[1], "to store the task's result")
    assert task.condition() is None, task.outcome()
    box.mark("store")
    assert integer(task.finish()) == 7


@pytest.mark.cluster
def test_the_first_pod_may_come_late(attempt):
    task = attempt("elastic_two_nodes", n=5).start(1)
    ends_or_says(task.pods[1], "waiting for")
    assert task.condition() is None, task.outcome()
    assert integer(task.start(0).finish()) == 10


@pytest.mark.cluster
@pytest.mark.parametrize(("n", "state"), [(-1, "recoverable"), (-2, "final"), (-3, "recoverable")])
def test_an_error_on_another_pod_reaches_flyte(attempt, n, state):
    task = attempt("elastic_two_nodes", n=n).start()
    outcome = task.finish()
    assert outcome.state == state and "bad luck" in outcome.message, outcome
    assert task.stored("outputs.pb") is None


@pytest.mark.cluster
@pytest.mark.parametrize(("name", "pods"), [("displaced", (0, 1)), ("displaced_alone", (0,))])
def test_a_displaced_pod_saves_and_does_not_succeed(box, attempt, name, pods):
    task = attempt(name).start(*pods)
    for pod in task.pods.values():
        pod.wait_for("training")
    task.pods[pods[-1]].process.terminate()
    for pod in task.pods.values():
        pod.wait_for("saving")
    box.mark("save")
    assert task.outcome() == ("recoverable", "Job failed", None)
    task.pods[0].process.terminate()  # Flyte deletes the job
    for index, pod in task.pods.items():
        pod.finish(-signal.SIGTERM)
        assert (box.work / f"saved{index}").exists()
    # It would fail a job that went on with a new pod, however well that ended.
    assert task.stored("error.pb") is None


@pytest.mark.cluster
def test_a_dropped_pod_does_not_end_a_job_that_goes_on(box, attempt):
    task = attempt("outlives_a_node").start(0).start(1, env={"BROKEN": "1"})
    ends_or_says(task.pods[1], "to store the task's result")
    assert task.condition() is None, task.outcome()
    box.mark("end")
    assert integer(task.finish()) == 1 and task.stored("error.pb") is None


@pytest.mark.cluster
def test_every_rank_has_the_tasks_context_and_a_result_may_be_large(attempt, minio):
    attempt("uses_the_context")
    key = "raw/0/_flytecheckpoints/state"
    minio.client.put_object(Bucket=BUCKET, Key=key, Body=b"from the last retry")
    task = attempt("uses_the_context", number=1).start()
    outcome = task.finish()
    assert outcome.state == "succeeded", outcome
    report, large = (outcome.outputs[name].scalar.blob.uri for name in ("o0", "o1"))
    assert task.read(report) == b"run1" and len(task.read(large)) > 17 << 20
    assert b"falling" in task.stored("deck.html") and outcome.outputs["o0"].metadata
    out = task.pods[1].so_far().out
    assert re.findall(r"found b'(.*)'", out) == ["from the last retry", "from this pod"]
    assert task.read(f"{task.raw}/_flytecheckpoints/_dst_cp") == b"from this pod"
    shard = re.search(r"wrote (\S+)", out)[1]
    assert shard.startswith(task.raw) and task.read(shard) == b"of rank 1"


@pytest.mark.cluster
def test_setup_installs_requirements_on_each_pod_and_output_dir_is_shared(box, attempt):
    from flytekit.core.constants import RUNTIME_PACKAGES_ENV_NAME

    box.write("requirements.txt", "./answers-1-py3-none-any.whl\n")
    with zipfile.ZipFile(box.work / "answers-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("answers.py", "BEST = 42\n")
        about = "answers-1.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: answers\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    task = attempt("installs")
    for index in (0, 1):
        site = dict.fromkeys(("PYTHONPATH", "PIP_TARGET"), str(box.root / f"site{index}"))
        # An image's `runtime_packages`, which flytekit installs wherever it sets up a context.
        task.start(index, env={**site, RUNTIME_PACKAGES_ENV_NAME: "--dry-run -r requirements.txt"})
    assert integer(task.finish()) == 42
    for index, pod in task.pods.items():
        assert (box.work / f"kept/rank{index}").read_text() == f"{box.root}/site{index}/answers.py"
        assert pod.so_far().out.count("Would install") == 1
