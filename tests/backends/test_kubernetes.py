"""On a real Kubernetes with one kubelet. Operators, Kueue and gang schedulers are stand-ins."""

import json
import re
import sys

import pytest

from support.clusters import AT_HOME, STEPS
from support.gang_scheduler import SCHEDULERS, definition
from support.leaks import places_of
from support.sandbox import ROOT, accuracy, wait_for, weights

pytestmark = pytest.mark.cluster


def resumes(launcher, size, after):
    """Wait until it trains at that size in an attempt later than `after`, and return which."""

    def latest():
        found = re.findall(r"attempt (\d+) of (\d) ", launcher.so_far().out)
        assert launcher.process.poll() is None, launcher.so_far()
        return [int(n) for n, of in found[-1:] if int(n) > after and int(of) == size]

    return wait_for(latest, f"{size} nodes", 150, pause=0.1)[0]


@pytest.mark.parametrize("backend", ["kubernetes", "kubeflow"])
def test_it_scales_while_training(box, request, backend):
    cluster = request.getfixturevalue(backend)
    box.script(STEPS)
    launcher = cluster.start("--nodes", "2:3", "train.py")
    attempt = resumes(launcher, 3, -1)
    for size in (2, 3, 2):
        box.paceline("scale", launcher.run_id, size)
        attempt = resumes(launcher, size, attempt)
    box.mark("done")
    assert launcher.finish().out.count("began") == 1 and box.json("why") is None


def test_it_survives_the_deletion_of_any_pod(box, kubernetes):
    box.script(STEPS)
    launcher = kubernetes.start("--nodes", 2, "train.py")
    attempt = resumes(launcher, 2, -1)
    for index in (1, 0):
        kubernetes.kubectl("delete", "pod", kubernetes.pods()[index], "--wait=false")
        attempt = resumes(launcher, 2, attempt)
        assert (box.json("why")["kind"], box.json("why")["node"]) == ("preempted", index)
    box.mark("done")
    result = launcher.finish()
    assert result.out.count("saved on SIGTERM") == 4, "a deleted pod's last lines are kept"
    assert (box.json("status")["attempts"], box.json("status")["restarts"]) == (3, 0)


@pytest.mark.parametrize("backend", ["kubernetes", "kubeflow"])
def test_another_pod_takes_over_and_the_first_ones_replacement_joins(box, request, backend):
    cluster = request.getfixturevalue(backend)
    box.script(STEPS)
    launcher = cluster.start("--nodes", "1:2", "train.py")
    attempt = resumes(launcher, 2, -1)
    cluster.kubectl("delete", "pod", cluster.pods()[0], "--wait=false")
    launcher.wait_for("takes over as the coordinator")
    resumes(launcher, 2, attempt)
    assert sum(len(group["ranks"]) for group in box.json("stacks")["groups"]) == 2
    box.mark("done")
    assert launcher.finish().out.count("began") == 1


ECC = """
if os.uname().nodename.endswith("-1"):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
if os.environ["WORLD_SIZE"] == "2":
    helpers.forever()
helpers.until("done")
"""


def test_a_dropped_pod_of_a_job_stays_out(box, kubernetes):
    box.script(AT_HOME + ECC)
    launcher = kubernetes.start("--nodes", "1:2", "train.py")
    launcher.wait_for("(on node1) is dropped")
    box.mark("done")
    assert launcher.finish().err.count("is dropped") == 1


def test_a_dropped_pod_of_a_pytorchjob_is_replaced_on_another_machine(box, kubeflow):
    box.script(AT_HOME + ECC)
    launcher = kubeflow.start("--nodes", "1:2", "train.py")
    launcher.wait_for("(on node1) is dropped")
    # The test cluster has no other machine.
    wait_for(lambda: "node affinity" in json.dumps(kubeflow.items("pods")), pause=0.5)
    box.mark("done")
    assert launcher.finish().err.count("is dropped") == 1


def test_an_extra_pod_does_not_hold_up_success(box, kubernetes):
    kubernetes.apply("ResourceQuota", "one", spec={"hard": {"pods": "1"}})
    box.script(AT_HOME + "helpers.mark('up'); helpers.until('go')")
    # The second pod, once it is let in, starts too late to join.
    slow = "[ $JOB_COMPLETION_INDEX = 0 ] || sleep 300"
    launcher = kubernetes.start("--nodes", "1:2", "--setup", slow, "train.py")
    box.marked("up")
    kubernetes.kubectl("delete", "resourcequota", "one")
    box.mark("go")
    launcher.finish()
    kubernetes.kubectl("wait", "--for=condition=Complete", "job", "--all", "--timeout=120s")
    assert kubernetes.pods() == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--cpus", 999), "unschedulable: .*Insufficient cpu"),
        (("--image", "localhost/absent:1", "-o", "patch=never.yaml"), "cannot pull the image"),
        (("--memory", "2G"), "exceeded quota: small"),
        (("--mount", "pvc://absent:/data"), '"absent" not found'),
        (("-o", "queue=team"), "Kueue's queue team"),
    ],
    ids=["unschedulable", "image", "quota", "volume", "queue"],
)
def test_a_pending_job_says_why(box, kubernetes, options, reason):
    if "quota" in reason:
        kubernetes.apply("ResourceQuota", "small", spec={"hard": {"limits.memory": "1Gi"}})
    box.write("never.yaml", "spec: {template: {spec: {containers: [{imagePullPolicy: Never}]}}}")
    box.script("")
    id = kubernetes.detach(*options, "train.py")
    kubernetes.until(lambda s: s["state"] == "pending" and re.search(reason, s["reason"]), reason)
    box.paceline("stop", id)
    assert box.json("status")["state"] == "stopped" and kubernetes.leftovers() == []


def test_a_gpu_a_claim_a_patch_and_a_user_who_is_not_root(box, kubernetes):
    name, disk = kubernetes.namespace, box.root / "disk"
    (disk / "out").mkdir(parents=True)
    (disk / "out").chmod(0o777)
    (disk / "input").write_text("data")
    space = {"accessModes": ["ReadWriteMany"], "storageClassName": name}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(disk)}}
    kubernetes.apply("PersistentVolume", name, spec={**space, **volume})
    wish = {"resources": {"requests": {"storage": "1Gi"}}}
    kubernetes.apply("PersistentVolumeClaim", "disk", spec={**space, **wish})
    gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "8"}}})
    kubernetes.kubectl("patch", "node", "node1", "--subresource=status", "-p", gpu)
    patch = """
        metadata: {annotations: {team: vision}}
        spec:
          template:
            spec:
              securityContext: {runAsUser: 1000}
              containers: [{env: [{name: PATCHED, value: "yes"}]}]
    """
    box.write("patch.yaml", patch)
    box.script("""
        import os
        shm = [line.split()[2] for line in open("/proc/mounts") if " /dev/shm " in line][-1]
        with open(os.environ["PACELINE_OUTPUT_DIR"] + "/result", "w") as file:
            print(open("/in/input").read(), os.environ["PATCHED"], os.getuid(), shm, file=file)
    """)
    options = ("--gpus", 2, "--mount", "pvc://disk:/in", "--output-dir", "pvc://disk/out")
    kubernetes.run(*options, "--python", "/usr/bin/python3", "-o", "patch=patch.yaml", "train.py")
    assert (disk / "out/result").read_text() == "data yes 1000 tmpfs\n"
    (job,) = kubernetes.items("jobs")
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert job["metadata"]["annotations"]["team"] == "vision"
    kubernetes.kubectl("delete", "job", job["metadata"]["name"])
    wait_for(lambda: not kubernetes.leftovers(), "the Job to take all with it", pause=0.5)


def test_running_out_of_memory_is_named(box, kubernetes):
    box.script("hoard = [b'x' * (8 << 20) + bytes(n) for n in range(100)]")
    kubernetes.run("--memory", "200M", "train.py", code=137)
    assert box.json("why")["kind"] == "out-of-memory"
    (pod,) = kubernetes.items("pods")
    assert "SIGKILL" in pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"]


@pytest.mark.parametrize("backend", ["kubernetes", "kubeflow"])
def test_an_image_with_no_such_python(box, request, backend):
    cluster = request.getfixturevalue(backend)
    box.script("")
    assert "--python" in cluster.start("--python", "snake", "train.py").finish(1).err
    assert box.json("why")["kind"] == "platform"
    assert backend == "kubernetes" or not cluster.items("pytorchjobs")


def test_the_pods_of_a_pytorchjob_are_not_killed_for_ever(box, kubeflow):
    box.script("")
    box.write("hoard", "#!/bin/sh\nexec tail /dev/zero", executable=True)
    options = ("--python", "/paceline/outputs/hoard", "--memory", "50M", "--max-restarts", 0)
    assert "killed 4 times" in kubeflow.start(*options, "train.py").finish(1).err
    assert not kubeflow.items("pytorchjobs")


def test_a_failed_run_ends_though_an_old_operator_never_fails_its_job(box, kubeflow):
    box.write("old.yaml", "metadata: {annotations: {stand-in/version: '1.7'}}")
    box.script("raise SystemExit(3)")
    kubeflow.start("--max-restarts", 0, "-o", "patch=old.yaml", "train.py").finish(3)
    wait_for(lambda: not kubeflow.leftovers(), "the job to be deleted", pause=0.5)


def test_a_pod_on_a_dead_machine_is_named_and_does_not_hold_up_the_end(box, kubernetes):
    machine = f"dead-{kubernetes.namespace}"
    kubernetes.apply("Node", machine)  # with no kubelet
    box.write("by-hand.yaml", "spec: {template: {spec: {schedulerName: nobody}}}")
    box.script(AT_HOME + "helpers.mark('up'); helpers.until('done')")
    launcher = kubernetes.start("--nodes", "1:2", "-o", "patch=by-hand.yaml", "train.py")
    wait_for(lambda: len(kubernetes.items("pods")) == 2, pause=0.2)
    first, second = (pod["metadata"]["name"] for pod in kubernetes.items("pods"))
    for pod, node in ((first, "node1"), (second, machine)):
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}}
        binding["target"] = {"name": node}
        kubernetes.kubectl("create", "-f", "-", input=json.dumps(binding).encode())
    container = {"name": "paceline", "state": {"running": {}}}
    status = json.dumps({"status": {"phase": "Running", "containerStatuses": [container]}})
    kubernetes.kubectl("patch", "pod", second, "--subresource=status", "-p", status)
    kubernetes.kubectl("delete", "pod", second, "--grace-period=1", "--wait=false")
    box.marked("up")
    launcher.wait_for("out-of-service")
    assert machine in box.json("status")["reason"]
    box.mark("done")
    launcher.finish()
    (job,) = kubernetes.items("jobs")
    assert "Complete" not in [condition["type"] for condition in job["status"]["conditions"]]
    box.paceline("rm", launcher.run_id, timeout=30)
    kubernetes.kubectl("delete", "node", machine)


HOST_NETWORK = "spec: {template: {spec: {hostNetwork: true}}}"


def test_pods_on_the_machines_network_find_each_other(box, kubernetes):
    box.write("host.yaml", HOST_NETWORK)
    box.script(AT_HOME + "helpers.meet(); print(os.uname().nodename)")
    options = ("--nodes", 2, "--join-timeout", 60, "-o", "patch=host.yaml")
    result = kubernetes.run(*options, "train.py")
    assert result.lines(0) == result.lines(1) == ["node1"]


def test_two_elastic_pytorchjobs_share_a_machines_network(box, kubeflow):
    """The operator's port keeps each job's second pod off the only machine."""
    box.write("host.yaml", HOST_NETWORK)
    box.script(AT_HOME + "helpers.mark(sys.argv[1]); helpers.until('a', 'b')")
    options = ("--nodes", "1:2", "-o", "patch=host.yaml", "train.py")
    for launcher in [kubeflow.start(*options, name) for name in "ab"]:
        launcher.finish()


def test_logs_that_could_not_be_read_at_the_end_are_fetched_later(box, kubernetes):
    kubernetes.misbehave()
    kubernetes.no_logs.touch()
    box.script("print(*range(500), sep='\\n'); raise ValueError('bad batch')")
    kubernetes.detach("--max-restarts", 0, "train.py")
    kubernetes.kubectl("wait", "--for=condition=Failed", "job", "--all", "--timeout=120s")
    assert box.json("status")["state"] == "failed"
    kubernetes.no_logs.unlink()
    assert box.paceline("logs").lines()[:500] == list(map(str, range(500)))
    assert box.json("why")["message"] == "ValueError: bad batch"


@pytest.mark.parametrize("kind", ["pytorchjob", "jaxjob", "trainjob"])
def test_a_held_job_of_kubeflows_runs_the_edited_code(box, kubeflow, kind):
    box.script("raise SystemExit(1)")
    options = ("--nodes", 2, "--hold", "10m", "--max-restarts", 0, "-o", f"kind={kind}")
    launcher = kubeflow.start(*options, "train.py")
    launcher.wait_for("held for 10m")
    box.script("print('mended')")
    box.paceline("restart")
    assert launcher.finish().out.count("mended") == 2


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("kind", ["job", "pytorchjob", "trainjob"])
def test_no_secret_outlives_the_job(box, request, kind, code):
    cluster = request.getfixturevalue("kubernetes" if kind == "job" else "kubeflow")
    box.write(".env", "made-up-file")
    box.script(f"import os; print(os.environ['HF_TOKEN'][::-1], open('.env').read()); exit({code})")
    options = ("--env=HF_TOKEN=made-up-token", *([] if kind == "job" else [f"-okind={kind}"]))
    result = cluster.run(*options, "--max-restarts=0", "train.py", code=code)
    assert result.lines() == ["nekot-pu-edam made-up-file"]
    wait_for(lambda: not cluster.items("secrets"), "the Secrets to be deleted", 30, pause=0.5)
    assert not list(places_of("made-up-token", [box.root, cluster.items(cluster.kinds)]))


def test_the_log_of_a_pod_that_nobody_watched_stays_on_the_volume(box, kubernetes):
    box.script(AT_HOME + "print('hello', flush=True); helpers.mark('up'); helpers.forever()")
    id = kubernetes.detach("train.py")
    box.marked("up")
    kubernetes.kubectl("delete", "job", "--all", "--cascade=foreground")
    (log,) = box.work.glob(f".paceline-{id}-logs/node-0-*.log")
    assert "[0] hello\n" in log.read_text() and "this node got SIGTERM" in log.read_text()
    assert log.parent.stat().st_mode & 0o077 == 0


@pytest.fixture
def queue(kubernetes):
    """The options for a queue of Kueue's with room for two pods."""
    kubernetes.stand_in("kueue", kubernetes.namespace, 2)
    return ("-o", "queue=team", "--cpus", 0.1)


def test_kueue_admits_a_range_at_the_size_that_fits(box, kubernetes, queue):
    box.script(STEPS)
    launcher = kubernetes.start("--nodes", "1:8", *queue, "train.py")
    resumes(launcher, 2, -1)
    pods = kubernetes.pods()
    assert "elastic-job" in box.paceline("scale", launcher.run_id, 1, code=2).err
    assert kubernetes.pods() == pods
    box.mark("done")
    launcher.finish()


def test_an_elastic_job_of_kueues_is_scaled_in_place(box, kubernetes, queue):
    box.write("elastic.yaml", "metadata: {annotations: {kueue.x-k8s.io/elastic-job: 'true'}}")
    box.script(STEPS)
    launcher = kubernetes.start("--nodes", "1:2", *queue, "-o", "patch=elastic.yaml", "train.py")
    attempt = resumes(launcher, 2, -1)
    first = kubernetes.pods()[0]
    box.paceline("scale", launcher.run_id, 1)
    resumes(launcher, 1, attempt)
    assert kubernetes.pods()[0] == first
    box.mark("done")
    launcher.finish()


@pytest.mark.parametrize(
    ("backend", "gang"), [("kubernetes", "volcano"), ("kubeflow", "coscheduling")]
)
def test_no_pod_of_a_gang_starts_until_enough_fit(box, request, backend, gang):
    cluster = request.getfixturevalue(backend)
    groups = [f"podgroups.{scheduler.group}" for scheduler in SCHEDULERS.values()]
    for name, scheduler in zip(groups, SCHEDULERS.values(), strict=True):
        kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        crd = json.dumps({**kind, "metadata": {"name": name}, "spec": definition(scheduler)})
        cluster.kubectl("apply", "--server-side", "-f", "-", input=crd.encode())
    cluster.kubectl("wait", "--for=condition=Established", "crds", *groups)
    room = box.write("room", "1", box.root)
    cluster.stand_in("gang_scheduler", cluster.namespace, room)

    role = documented_role()
    cluster.kubectl("apply", "-f", "-", input=role.replace("podgroups", "others").encode())
    box.enter += cluster.with_the_role("paceline")
    if gang == "volcano":
        findings = box.json("doctor", *cluster.on, "-o", "gang=volcano", code=None)["findings"]
        (problem,) = (finding for finding in findings if finding["state"] == "problem")
        assert "may not: create, patch, delete podgroups" in problem["detail"]
    cluster.kubectl("apply", "-f", "-", input=role.encode())

    box.script(AT_HOME + "print('of', os.environ['WORLD_SIZE'])")
    launcher = cluster.start("--nodes", "2:3", "-o", f"gang={gang}", "train.py")
    launcher.wait_for("room for 1 of a gang of 2")
    assert not any(pod["spec"].get("nodeName") for pod in cluster.items("pods"))
    (group,) = cluster.items(",".join(groups))
    assert group["metadata"]["ownerReferences"][0]["name"] == group["metadata"]["name"]
    room.write_text("2")
    assert launcher.finish().out.count("of 2") == 2
    box.paceline("rm", launcher.run_id)
    assert not cluster.items(",".join(groups))


def test_a_refused_submission_leaves_nothing(box, kubernetes):
    box.script("")
    box.write("typo.yaml", "spec: {template: {spec: {nodeSelectr: {a: b}}}}")

    def refused(*options):
        return box.refused("run", *kubernetes.on, "--output-dir", "pvc://x", *options, "train.py")

    assert re.search("nodeSelectr.*the patch file", refused("-o", "patch=typo.yaml"))
    assert "-o namespace" in refused("-o", "namespace=absent")
    assert "get-contexts" in refused("-o", "context=absent")
    kubernetes.apply("ResourceQuota", "none", spec={"hard": {"services": "0"}})
    wait_for(lambda: kubernetes.items("resourcequotas")[0].get("status"), pause=0.2)
    assert "exceeded quota" in refused()  # at the last of its objects
    wait_for(lambda: not kubernetes.leftovers(), pause=0.2)


PROXY = """
import socket, threading
def carry(source, target):
    while data := source.recv(65536):
        target.sendall(data)
server = socket.create_server(("127.0.0.1", %d))
print("listening", flush=True)
while True:
    ends = server.accept()[0], socket.create_connection(("127.0.0.1", 6443))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=carry, args=pair, daemon=True).start()
"""


def test_an_api_outage_loses_no_line(box, kubernetes):
    def proxy():
        started = box.background(sys.executable, "-c", PROXY % box.port)
        started.wait_for("listening")
        return started

    config = (kubernetes.state / "kubeconfig").read_text().replace(":6443", f":{box.port}")
    through_it = ["env", f"KUBECONFIG={box.write('kubeconfig', config, box.root)}"]
    box.script(f"""{AT_HOME}
for count in range(10**6):
    print(count)
    time.sleep(0.002)
    if count % 500 == 0:
        helpers.mark(f"at{{count}}")
    if os.path.exists("done"):
        sys.exit(print("last", count))
""")
    line = proxy()
    box.enter += through_it
    launcher = kubernetes.start("train.py")
    launcher.wait_for("[0] 100\n")
    line.process.kill()
    launcher.wait_for("will ask again")
    status = box.json("status")
    assert status["state"] == "running" and "cannot reach" in status["reason"]
    box.marked(f"at{(len(launcher.so_far().lines()) // 500 + 2) * 500}")
    line = proxy()
    launcher.wait_for("answers again")
    box.mark("done")
    *counts, last = launcher.finish().lines()
    assert counts == list(map(str, range(int(last.split()[1]) + 1)))
    line.process.kill()
    line.finish(None)
    assert box.paceline("logs").lines() == [*counts, last], "a finished run needs no cluster"
    del box.enter[-2:]


def test_the_dry_run_is_ready_for_kubectl_apply(box, kubernetes):
    box.script("import os; print('world', os.environ['WORLD_SIZE'], os.environ['WORD'])")
    options = ("--nodes", 2, "--env", "WORD=no", "--name", "on", "--dry-run", "train.py")
    kubernetes.kubectl("apply", "-f", "-", input=kubernetes.run(*options).stdout)
    kubernetes.kubectl("wait", "--for=condition=Complete", "job", "--all", "--timeout=120s")
    assert "[0] world 2 no\n" in kubernetes.kubectl("logs", "-l", "paceline/run", "--tail=-1").out


def documented_role():
    page = (ROOT / "docs/kubernetes.md").read_text()
    return re.search(r"```yaml\n([^`]*kind: Role\n[^`]*)", page)[1]


def test_the_documented_rights_are_enough(box, kubernetes):
    kubernetes.kubectl("apply", "-f", "-", input=documented_role().encode())
    box.enter += kubernetes.with_the_role("paceline")
    assert all(x["state"] != "problem" for x in box.json("doctor", *kubernetes.on)["findings"])
    box.script(AT_HOME + "helpers.mark('up'); helpers.forever()")
    assert "Ask for the rights" in kubernetes.run("-o", "namespace=default", "train.py", code=2).err
    id = kubernetes.detach("--nodes", "1:2", "train.py")
    box.marked("up")
    box.paceline("scale", id, 1)
    assert "groups" in box.json("stacks")
    box.paceline("rm", "--force", id)
    del box.enter[-2:]
    assert kubernetes.leftovers() == []


def test_the_jax_example_as_a_jaxjob(box, kubeflow):
    script = ROOT / "examples/jax_spmd/train.py"
    result = kubeflow.run("--nodes", 2, "--code", script.parent, script)
    assert "JAXJob" in result.err and "2 processes, 4 devices" in result.out
    assert accuracy(result) >= 0.95 and weights(result, 2)


def test_a_trainjob_succeeds_and_a_failed_one_is_not_trained_again(box, kubeflow):
    box.script(AT_HOME + "print('of', os.environ['WORLD_SIZE']); sys.exit(int(sys.argv[1]))")
    options = ("-o", "kind=trainjob", "train.py")
    assert kubeflow.run("--nodes", 2, *options, 0).out.count("of 2") == 2
    kubeflow.detach("--name", "fails", *options, 3)

    def restarted():
        pods = [
            pod for pod in kubeflow.items("pods") if pod["metadata"]["name"].startswith("fails")
        ]
        if not (pods and pods[0]["status"].get("containerStatuses")):
            return None
        status = pods[0]["status"]["containerStatuses"][0]
        ended = status["restartCount"] and "running" not in status["state"]
        return ended and pods[0]["metadata"]["name"]

    again = kubeflow.kubectl("logs", wait_for(restarted, pause=0.5)).out
    assert '"verdict"' in again and "of 1" not in again


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [("pytorchjob", "1"), ("pytorchjob", "2:4"), ("jaxjob", "2"), ("trainjob", "2")],
)
def test_the_server_accepts_every_manifest_strictly(box, kubeflow, kind, nodes):
    box.script("")
    box.write(
        "patch.yaml", "spec: {template: {spec: {containers: [{env: [{name: A, value: b}]}]}}}"
    )
    options = (
        "--nodes",
        nodes,
        "--gpus",
        "A100:8",
        "--cpus",
        1.5,
        "--memory",
        "1G",
        "--time",
        "1h",
    )
    options += ("-o", f"kind={kind}", "-o", "queue=team", "-o", "patch=patch.yaml")
    manifests = kubeflow.run(*options, "--mount", "pvc://a/b:/c", "--dry-run", "train.py").stdout
    strictly = ("apply", "--server-side", "--dry-run=server", "--validate=strict", "-f", "-")
    kubeflow.kubectl(*strictly, input=manifests)
    misspelt = manifests.replace(b"activeDeadlineSeconds", b"activeDeadline")
    kubeflow.kubectl(*strictly, input=misspelt, code=1)


def test_a_pod_that_comes_after_a_restart_has_the_edited_code(box, kubernetes):
    box.script("import helpers\nprint('old')\nhelpers.forever()")
    launcher = kubernetes.start("--nodes", 2, "train.py")
    launcher.wait_for("] old", 2)
    box.script("import helpers\nprint('new')\nhelpers.forever()")
    box.paceline("restart")
    launcher.wait_for("] new", 2)
    kubernetes.kubectl("delete", "pod", kubernetes.pods()[1], "--wait=false")
    launcher.wait_for("] new", 4)
    assert launcher.so_far().out.count("] old") == 2
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)
    wait_for(lambda: not kubernetes.leftovers(), pause=0.2)
