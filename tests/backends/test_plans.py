"""What would be sent to a cluster, and what is refused first. No cluster is needed."""

import functools
import io
import json
import os
import re
import subprocess
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

import paceline
from paceline.agent import platforms
from paceline.agent.platforms import NodeLocation
from paceline.agent.unpack import unpack
from paceline.backends import planning
from paceline.backends.base import PlanContext
from paceline.backends.kubernetes import diagnosis, refusals, remade_pods
from paceline.job.spec import Job
from support import kueue
from support.kubeflow_operator import objections
from support.leaks import joined_code, places_of

POD = ("--on", "kubernetes", "--image", "x", "--output-dir", "pvc://out")
FLOW = ("--on", "kubeflow", *POD[2:])


@pytest.fixture(autouse=True)
def no_cluster(box):
    box.script("print('hello')")
    box.env["KUBECONFIG"] = str(box.root / "no-kubeconfig")


def requests(box, *options, **more):
    return json.loads(box.run("--dry-run", "--json", *options, **more).out)


def archive(manifests):
    return zipfile.ZipFile(io.BytesIO(joined_code(manifests)))


def sent(box, *options, **more):
    names = archive(requests(box, *POD, *options, **more)).namelist()
    return {name[5:] for name in names if name.startswith("code/") and not name.endswith("/")}


def test_the_bundle_leaves_out_what_git_would(box):
    files = ["a.log", "keep.log", "data/x", "lab/b.py", "lab/c.tmp", "lab/data/y", "env/pyvenv.cfg"]
    for name in (*files, ".git/HEAD", "lab/__pycache__/b.pyc"):
        box.write(name, "")
    (box.work / ".gitignore").write_bytes(
        b"\xef\xbb\xbf*.log\r\n/data/\r\n# caf\xe9\r\n[\r\n\\\r\n"
    )
    (box.work / ".pacelineignore").write_text("!keep.log\nhelpers.py\n.*ignore", "utf-8-sig")
    box.write("lab/.gitignore", "*.tmp")
    os.mkfifo(box.work / "pipe")
    assert sent(box, "train.py") == {"train.py", "keep.log", "lab/b.py", "lab/data/y"}
    box.write("lab/run.log", "")
    assert sent(box, "--code", "lab", "lab/b.py") == {"b.py", "data/y"}


@pytest.mark.parametrize("place", ["work", "worktree"])
@pytest.mark.parametrize("users_file", ["config/git/ignore", "elsewhere"])
def test_the_bundle_leaves_out_what_the_user_or_the_repository_hides(box, place, users_file):
    box.env["HOME"] = str(box.root)
    box.execute("git", "init")
    box.execute("git", "add", "train.py")
    box.execute("git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a")
    box.execute("git", "worktree", "add", box.root / "worktree")
    if users_file == "elsewhere":
        box.execute("git", "config", "--global", "core.excludesFile", "~/elsewhere")
    box.write(users_file, "*.key\nhelpers.py", box.root)
    box.write(".git/info/exclude", ".env\n.*ignore")
    folder = box.root / place
    for name in (".env", "lab/.env", "lab/a.key", "lab/b.py"):
        box.write(name, "", folder)
    assert sent(box, "train.py", cwd=folder) == {"train.py", "lab/b.py"}
    assert sent(box, "b.py", cwd=folder / "lab") == {"b.py"}
    box.write(".pacelineignore", "!/.env\n!a.key", folder)
    assert sent(box, "train.py", cwd=folder) == {"train.py", "lab/b.py", ".env", "lab/a.key"}


def test_the_bundle_never_holds_a_store_of_runs(box):
    for name in (
        "state/paceline/runs/a/private.json",
        "paceline-7/orders.json",
        "paceline-7/control",
    ):
        box.write(name, "")
    env = {"PACELINE_HOME": None, "XDG_STATE_HOME": str(box.work / "state")}
    assert sent(box, "train.py", env=env) == {"train.py", "helpers.py"}


def test_the_archive_unpacks_with_links_and_modes_where_the_job_was_started(box):
    box.write("tools/go.sh", "#!/bin/sh", executable=True)
    box.write("outside", "far", box.root)
    (box.work / "loop").symlink_to(box.work)
    (box.work / "far").symlink_to(box.root / "outside")
    options = ("--code", "..", "--no-python", box.work / "tools/go.sh")
    found = archive(requests(box, *POD, *options, cwd=box.work / "tools"))
    orders = json.loads(found.read("orders.json"))
    assert (orders["command"], orders["posting"]["workdir"]) == (["./go.sh"], "code/tools")
    unpack(found.fp, str(box.root / "there"))
    code = box.root / "there/code"
    assert os.access(code / "tools/go.sh", os.X_OK) and os.readlink(code / "loop") == "."
    assert (code / "far").read_text() == "far" and not (code / "far").is_symlink()


def test_the_archive_holds_all_of_paceline_that_a_script_imports(box):
    unpack(archive(requests(box, *POD, "train.py")).fp, str(box.root / "there"))
    # -S: the installed package is out of sight, as in an image that lacks it.
    command = [sys.executable, "-S", "-c", "import paceline.train; print(paceline.__version__)"]
    done = subprocess.run(command, cwd=box.root / "there", capture_output=True, text=True)
    assert done.stdout.strip() == paceline.__version__, done.stderr


def test_a_bundle_that_is_too_large_names_its_biggest_files(box):
    (box.work / "weights.pt").write_bytes(os.urandom(9 << 20))
    assert "weights.pt (9.0 MiB)" in box.refused("run", *POD, "train.py")
    os.truncate(box.work / "weights.pt", 50 << 30)
    assert "weights.pt (51200.0 MiB)" in box.refused("run", "--on", "slurm", "train.py")


SLURM = ("--on", "slurm")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ((*SLURM, "missing.py"), "there is no script"),
        ((*POD, "missing.py"), "--code none"),
        ((*SLURM, "--code", "lab", "train.py"), "is outside --code"),
        ((*SLURM, "--code", "absent", "train.py"), "is not a folder"),
        ((*SLURM, "lab/ignored.py"), "left out of the code"),
        ((*SLURM, "-o", "partiton=a", "train.py"), "Did you mean 'partition'"),
        ((*SLURM, "-o", "partition=a\nb", "train.py"), "control character"),
        ((*SLURM, "-o", "sbatch.out=x", "train.py"), "rules out"),
        ((*SLURM, "-o", "sbatch.time=1", "train.py"), "leaves no time"),
        ((*SLURM, "--mount", "/a:/b", "train.py"), "does not support"),
        ((*SLURM, "--output-dir", "s3://x", "train.py"), "Give its path"),
        ((*SLURM, "--secret", "UNSET_ONE", "train.py"), "is not set"),
        ((*SLURM, "train.py"), "login node"),
        (("--on", "kubernetes", "train.py"), "Add --image"),
        ((*POD, "train.py"), "Check KUBECONFIG"),
        ((*POD, "--mount", "s3://x:/y", "train.py"), "pvc://CLAIM"),
        ((*POD, "--mount", "pvc://x", "train.py"), "SOURCE:/PATH"),
        ((*POD, "--memory", "16", "train.py"), "with its unit"),
        ((*POD, "--gpus", "a100", "train.py"), "TYPE:N"),
        ((*POD, "-o", "kind=jaxjob", "train.py"), "no setting 'kind'"),
        ((*POD, "-o", "namespace=../x", "train.py"), "not a valid namespace"),
        ((*POD, "-o", "patch=train.py", "train.py"), "a patch must be a mapping"),
        ((*POD, "-o", "patch=list.yaml", "train.py"), "part of a manifest"),
        ((*POD, "-o", "patch=null.yaml", "train.py"), "empty the labels"),
        ((*POD, "-o", "patch=bomb.yaml", "train.py"), "aliases expanded"),
        ((*FLOW, "-o", "kind=jaxjob", "--nodes", "1:2", "train.py"), "cannot be elastic"),
        ((*FLOW, "-o", "kind=trainjob", "--nodes", "1:2", "train.py"), "cannot be elastic"),
        ((*POD, "-o", "gang=vulcano", "train.py"), "Did you mean 'volcano'"),
        ((*POD, "-o", "patch=marks.yaml", "train.py"), "part of a manifest"),
        ((*FLOW, "-o", "kind=trainjob", "-o", "gang=volcano", "train.py"), "podGroupPolicy"),
        ((*FLOW, "-okind=trainjob", "-opatch=host.yaml", "--dry-run", "train.py"), "hostNetwork"),
        (("--gpus", 2, "train.py"), "local does not support"),
        (("-o", "a=b", "train.py"), "local has no setting"),
    ],
)
def test_refused_before_anything_is_made(box, call, said):
    box.write("lab/ignored.py", "")
    box.write(".gitignore", "ignored.py")
    box.write("marks.yaml", "metadata: {annotations: [a]}")
    box.write("host.yaml", "spec: {template: {spec: {hostNetwork: true}}}")
    box.write("list.yaml", "metadata: []")
    box.write("null.yaml", "spec: {template: {metadata: {labels: null}}}")
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 9))
    box.write("bomb.yaml", "\n".join(["a0: &a0 x", *levels]))
    assert said in box.refused("run", *call, env={"PATH": str(box.site)})


def test_a_cluster_with_no_kubeflow_or_volcano(box):
    """A stand-in that knows no path, since the test cluster has the CRDs."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=box.site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
        context = {"name": "c", "context": {"cluster": "c"}}
        config = {"current-context": "c", "clusters": [cluster], "contexts": [context]}
        box.write("no-kubeconfig", json.dumps(config), box.root)
        said = box.refused("run", *FLOW, "train.py")
        assert "Install Volcano" in box.refused("run", *POD, "-o", "gang=volcano", "train.py")
        server.shutdown()
    assert "serves no PyTorchJob" in said and "--on kubernetes" in said


def test_a_missing_extra_gets_one_line(box):
    box.install("kubernetes", "raise ImportError")
    assert "pip install '.[kubernetes]'" in box.refused("run", *POD, "train.py")


@pytest.mark.slow
@given(st.text(min_size=1, max_size=200).filter(lambda name: name.strip() and "\0" not in name))
def test_any_name_makes_a_valid_and_distinct_one(name):
    job = Job(command=["x"], name=name)
    one, other = (
        planning.object_name(job, PlanContext(id, {}, {})) for id in ("0123abcd", "0123abce")
    )
    assert one != other
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", f"{one}-node-0-99999-abcde")


@pytest.mark.parametrize(
    ("options", "kind", "roles"),
    [
        (("--nodes", 1), "PyTorchJob", {"Master": 1}),
        (("--nodes", 3), "PyTorchJob", {"Master": 1, "Worker": 2}),
        (("--nodes", "2:4"), "PyTorchJob", {"Worker": 4}),
        (("--nodes", 2, "--framework", "jax"), "JAXJob", {"Worker": 2}),
        (("--nodes", 2, "-o", "kind=TrainJob"), "TrainJob", {}),
    ],
)
def test_kubeflows_shapes_keep_the_webhooks_rules(box, options, kind, roles):
    main = requests(box, *FLOW, "--name", "9" * 70, *options, "train.py")[0]
    spec = main["spec"]
    found = spec.get("pytorchReplicaSpecs") or spec.get("jaxReplicaSpecs") or {}
    assert (main["kind"], {name: role["replicas"] for name, role in found.items()}) == (kind, roles)
    assert ("elasticPolicy" in spec) == (":" in str(options[1])) and objections(main) == []
    main["metadata"]["name"] += "x" * 20
    assert objections(main) == ["no DNS-1035 name"]


@pytest.mark.parametrize(
    ("on", "nodes", "patch", "least", "warns"),
    [
        (POD, "2:8", "{}", "2", False),
        (POD, "2", "{}", None, False),
        (POD, "2:8", "metadata: {annotations: {kueue.x-k8s.io/elastic-job: 'true'}}", None, True),
        (FLOW, "2:8", "{}", None, True),
    ],
)
def test_a_queued_job_keeps_kueues_rules(box, on, nodes, patch, least, warns):
    box.write("patch.yaml", patch)
    options = ("--nodes", nodes, "-o", "queue=team", "-o", "patch=patch.yaml", "train.py")
    result = box.run("--dry-run", "--json", *on, *options)
    main = json.loads(result.out)[0]
    assert kueue.objections(main) == [] and kueue.annotation(main, "job-min-parallelism") == least
    assert ("only when all 8 nodes fit" in result.err) == warns


def test_volcanos_group_gets_the_pods_queue_and_priority_and_so_does_the_operator(box):
    pod = {"metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "lab"}}}
    pod["spec"] = {"priorityClassName": "high", "schedulerName": "ours"}
    box.write("patch.yaml", json.dumps({"spec": {"template": pod}}))
    options = ("--nodes", "2:4", "-o", "gang=volcano", "-o", "patch=patch.yaml", "train.py")
    main, *_, group = requests(box, *FLOW, *options)
    assert group["spec"] == {"minMember": 2, "queue": "lab", "priorityClassName": "high"}
    policy = main["spec"]["runPolicy"]["schedulingPolicy"]
    assert policy == {"minAvailable": 2, "queue": "lab", "priorityClass": "high"}
    template = main["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    assert template["spec"]["schedulerName"] == "ours"


@pytest.mark.parametrize("on", [POD, FLOW, (*FLOW, "-okind=trainjob")])
def test_only_secrets_carry_the_code_the_variables_and_the_arguments(box, on):
    box.write(".env", "KEY=made-up-1")
    manifests = requests(box, *on, "--env=PLAIN=made-up-2", "train.py", "made-up-3")
    secrets = [x for x in manifests if x["kind"] == "Secret"]
    assert all(list(places_of(f"made-up-{n}", joined_code(secrets))) for n in (1, 2, 3))
    others = [x for x in manifests if x not in secrets]
    assert {x["kind"] for x in others[1:]} <= {"Service"}
    assert not list(places_of("made-up", others))


def test_a_target_a_job_file_and_flags_are_merged_into_the_script(box):
    target = 'backend = "slurm"\ngpus = "a100:4"\n'
    target += 'option = { partition = "gpu", sbatch.exclusive = true }'
    box.write("paceline.toml", f"[targets.big]\n{target}")
    box.write("job.yaml", "command: train.py\non: big\nmemory: 1.5G\noptions: {account: lab}")
    flags = ("-f", "job.yaml", "-o", "partition=long", "--nodes", "2:4", "--time", "1h")
    script = box.run(*flags, "--dry-run").out
    assert re.findall(r"(?m)^#SBATCH --(.*)", script) == [
        *("job-name=train-run-id", "nodes=2-4", "open-mode=append"),
        *("requeue", "signal=B:USR1@40", "no-kill", "time=63", "gres=gpu:a100:4", "mem=1536M"),
        *("partition=long", "exclusive", "account=lab"),
    ]
    assert requests(box, *flags) == [{"script": script}]
    subprocess.run(["sh", "-n"], input=script.encode(), check=True)


def test_under_pyxis_a_range_is_requeued_whole(box):
    options = ("--image", "nvcr.io#a/b:1", "--nodes", "1:2", "--mount", "/my data:/in")
    script = box.run(*SLURM, *options, "--dry-run", "train.py").out
    assert "--container-image='nvcr.io#a/b:1'" in script and "',/my data:/in'" in script
    assert "no-kill" not in script


@pytest.mark.parametrize("on", [SLURM, POD, FLOW])
def test_a_dry_run_shows_no_secret_and_makes_nothing(box, on):
    box.env["HIDDEN"] = "s3cr3t-value"
    options = (*on, "--secret", "HIDDEN", "train.py")
    text, bodies = box.run("--dry-run", *options).out, requests(box, *options)
    assert "s3cr3t" not in text and not box.home.exists()
    if on != SLURM:
        assert list(YAML(typ="safe").load_all(text)) == bodies and "<HIDDEN>" in text
        assert b"s3cr3t" not in archive(bodies).read("orders.json")


def test_a_dry_run_with_accents_under_an_ascii_locale(box):
    box.write("patch.yaml", "metadata: {annotations: {owner: Zoë}}")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zoë" in box.run(*POD, "-opatch=patch.yaml", "--dry-run", "train.py", env=ascii_only).out


def test_a_whole_pod_that_ran_out_of_memory_is_named():
    state = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
    pod = {"status": {"containerStatuses": [{"name": "c", "state": state}]}}
    failed = {"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}
    job = {"kind": "Job", "status": {"conditions": [failed]}}
    assert diagnosis.ending(job, [pod], "c").kind == "out-of-memory"
    failed["status"] = "False"
    assert diagnosis.ending(job, [pod], "c") is None


def test_a_refusal_blames_the_patch_only_when_it_may_be_the_cause():
    # As a server with Trainer 2.2.1's schema words it, with the path shortened.
    said = "failed to create typed patch object (...): .spec.{}: field not declared in schema"
    grace = said.format("terminationGracePeriodSeconds")
    assert "Trainer 2.3" in refusals.remedy("TrainJob", 500, grace)
    assert "Kubernetes 1.31" in refusals.remedy("Job", 500, said.format("successPolicy"))
    assert "patch file" in refusals.remedy("Job", 500, said.format("nodeSelectr"))
    assert "patch" not in refusals.remedy("Job", 500, "failed calling webhook")


def test_a_job_has_failed_before_its_last_pod_has_ended():
    target = {"type": "FailureTarget", "status": "True", "reason": "PodFailurePolicy"}
    job = {"kind": "Job", "status": {"conditions": [target]}}
    assert diagnosis.ending(job, [], "c").state == "failed"


def test_only_a_job_that_has_not_got_past_a_start_error_is_given_up():
    exited = {"involvedObject": {"name": "j"}, "message": "Pod: ns.j-worker-0 exited with code 128"}
    assert "--python" in remade_pods.start_error([], [exited], "c").output
    running = {"status": {"containerStatuses": [{"name": "c", "state": {"running": {}}}]}}
    assert remade_pods.start_error([running], [exited], "c") is None
    container = {"name": "j-worker-0", "fieldPath": "spec.containers{c}"}
    started = {"involvedObject": container, "reason": "Started"}
    assert remade_pods.start_error([], [exited, started], "c") is None


def test_a_node_finds_its_place_in_a_container_or_an_operators_pod(monkeypatch):
    monkeypatch.setenv("PATH", "")
    step = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_NODEID": "2"}
    step |= {"SLURM_STEP_NUM_NODES": "4", "SLURM_STEP_NUM_TASKS": "4"}
    site = platforms.recognise({**step, "SLURM_STEP_NODELIST": "r[2-3]-n[07,09],x"})
    assert (site.host, site.node_rank, site.nodes) == ("r2-n07", 2, "4")
    jax = {"JAX_COORDINATOR_ADDRESS": "a.b:29500", "JAX_PROCESS_ID": "1", "JAX_NUM_PROCESSES": "3"}
    assert platforms.recognise({**jax, "JOB_COMPLETION_INDEX": "1"}) == NodeLocation(
        "a.b", 29500, 1, "3"
    )
    assert platforms.recognise({"SLURM_JOB_ID": "5"}) is None
