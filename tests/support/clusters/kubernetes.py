"""A namespace in the test Kubernetes."""

import fcntl
import json
import os
import re
import sys
from pathlib import Path

from support.clusters.base import CRDS, IMAGE, Cluster, skip_without_the_vendors_data
from support.sandbox import ROOT, wait_for


class Kubernetes(Cluster):
    backend = "kubernetes"
    kinds = "jobs,pods,services,secrets,configmaps"

    def __init__(self, box, need):
        super().__init__(box)
        need("PACELINE_TEST_KUBERNETES" in os.environ, "the test cluster: make test-clusters")
        self.state = Path(os.environ["PACELINE_TEST_KUBERNETES"])
        self.namespace = f"test-{os.urandom(4).hex()}"
        self.on = ("--on", self.backend, "-o", f"namespace={self.namespace}")
        self.on += ("--image", IMAGE, "--python", sys.executable)
        self.no_logs = box.root / "no-logs"
        """After `misbehave`, every call for a log fails while this file exists."""
        self._stand_ins = []

    def living(self):
        self.box.enter = [self.state / "run"]
        self.kubectl("create", "namespace", self.namespace)
        wait_for(lambda: self.items("serviceaccounts"), pause=0.2)
        yield self
        crashed = [x.so_far() for x in self._stand_ins if x.process.poll() is not None]
        for stand_in in self._stand_ins:
            stand_in.process.kill()
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        assert not crashed

    def stand_in(self, name, *arguments):
        """Run one of tests/support until the test ends."""
        program = (sys.executable, ROOT / f"tests/support/{name}.py", *arguments)
        self._stand_ins.append(self.box.background(*program, env={"SANDBOX": ""}))
        return self._stand_ins[-1]

    def misbehave(self):
        proxy = self.stand_in("kubernetes_proxy", self.state / "cluster/pki", self.no_logs)
        proxy.wait_for("is the port")
        server = f"http://127.0.0.1:{proxy.so_far().out.split()[0]}"
        config = (self.state / "kubeconfig").read_text().replace("https://127.0.0.1:6443", server)
        self.box.enter += ["env", f"KUBECONFIG={self.box.write('proxied', config, self.box.root)}"]

    def kubectl(self, *arguments, **more):
        place = ("--kubeconfig", self.state / "kubeconfig", "--namespace", self.namespace)
        return self.box.execute("kubectl", *place, *arguments, **more)

    def apply(self, kind, name, api_version="v1", **fields):
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("apply", "-f", "-", input=json.dumps(manifest).encode())

    def with_the_role(self, role):
        """What goes before a command, for it to have those rights alone."""
        token = self.kubectl("create", "token", "default").out.strip()
        account = f"--serviceaccount={self.namespace}:default"
        self.kubectl("create", "rolebinding", "account", f"--role={role}", account)
        config = (self.state / "kubeconfig").read_text()
        config = re.sub(r"user: \{client.*", f"user: {{token: {token}}}}}]", config)
        return ["env", f"KUBECONFIG={self.box.write('kubeconfig', config, self.box.root)}"]

    def items(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-o", "json").out)["items"]

    def pods(self):
        """Those that run, by their host names."""
        running = (pod for pod in self.items("pods") if pod["status"]["phase"] == "Running")
        names = ((pod["spec"].get("hostname"), pod["metadata"]["name"]) for pod in running)
        return [name for _, name in sorted(names, key=str)]

    def leftovers(self):
        names = [f"{item['kind']}/{item['metadata']['name']}" for item in self.items(self.kinds)]
        return [name for name in names if name != "ConfigMap/kube-root-ca.crt"]


class Kubeflow(Kubernetes):
    """The real schemas and pods, with `kubeflow_operator.py` in the operator's place."""

    backend = "kubeflow"
    kinds = "pytorchjobs,jaxjobs,trainjobs," + Kubernetes.kinds

    def __init__(self, box, need):
        super().__init__(box, need)
        skip_without_the_vendors_data()

    def living(self):
        for _ in super().living():
            with open(self.state / "crds", "a+") as done:
                fcntl.flock(done, fcntl.LOCK_EX)
                if not os.fstat(done.fileno()).st_size:
                    files = [word for path in CRDS.glob("*jobs.yaml") for word in ("-f", path)]
                    self.kubectl("apply", "--server-side", *files)
                    self.kubectl("wait", "--for=condition=Established", "crds", "--all")
                    done.write("applied")
            self.stand_in("kubeflow_operator", self.namespace)
            yield self
