import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import settings

from support import clusters
from support.clouds.oci import Oci
from support.clouds.sagemaker import SageMaker
from support.hosts import Network
from support.sandbox import ROOT, Sandbox

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's `&` and nohup leave these ignored, which every process of a test would inherit.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

os.environ.pop("PACELINE_NOTIFY", None)  # or whoever runs the tests would hear of every job


def pytest_addoption(parser):
    parser.addoption("--backend", help="Another package's back end, for the contract suite.")
    parser.addoption("--backend-setting", action="append", default=[], help="KEY=VALUE, as for -o.")
    parser.addoption("--gpu", action="store_true", help="Let every script see the first GPU.")


def pytest_configure(config):
    Sandbox.gpus = "0" if config.getoption("gpu") else ""


@pytest.fixture(scope="session", autouse=True)
def _shared_folder(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    Sandbox.shared = own if worker_id == "master" else own.parent


@pytest.fixture
def box(tmp_path, request):
    sandbox = Sandbox(tmp_path)
    if request.node.get_closest_marker("quick_exit"):
        sandbox.exit_quickly()
    yield sandbox
    assert sandbox.clean_up() == [], "processes outlived their run"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not Sandbox.gpus:
        pytest.skip("needs a GPU: make test-gpu")


@pytest.fixture
def need():
    """Skip where something is missing; in CI, fail."""

    def need(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return need


@pytest.fixture
def network(box, need):
    tools = all(map(shutil.which, ("ip", "nft", "nsenter", "unshare")))
    need(os.geteuid() == 0 and tools, "root, iproute2 and nftables")
    made = Network(box.root)
    yield made
    made.close()


@pytest.fixture
def slurm(box, need):
    yield from clusters.Slurm(box, need).living()


@pytest.fixture
def ssh(box, need):
    yield from clusters.Ssh(box, need).living()


@pytest.fixture
def ssh_by_a_jump_host(box, need):
    yield from clusters.Ssh(box, need, has_a_jump_host=True).living()


@pytest.fixture
def kubernetes(box, need):
    yield from clusters.Kubernetes(box, need).living()


@pytest.fixture
def kubeflow(box, need):
    yield from clusters.Kubeflow(box, need).living()


@pytest.fixture
def minio(box, need):
    from support import minio

    need(minio.PROGRAM.exists(), "tests/testbeds/minio.sh")
    with contextlib.closing(minio.Minio(box.root / "minio")) as server:
        yield server


@pytest.fixture
def local(box):
    return clusters.Cluster(box)


@pytest.fixture
def sagemaker_local(box):
    cluster = clusters.Cluster(box)
    cluster.on = ("--on", "sagemaker-local")
    return cluster


@pytest.fixture(scope="session")
def example_plugin(tmp_path_factory):
    """A folder into which pip has installed it."""
    folder = tmp_path_factory.mktemp("plugin")
    install = ["pip", "install", "--quiet", "--target", folder, ROOT / "examples/task_spooler"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


@pytest.fixture
def task_spooler(box, need, example_plugin):
    yield from clusters.TaskSpooler(box, need, example_plugin).living()


@pytest.fixture
def plugin(request, box):
    if name := request.config.getoption("backend"):
        return clusters.Plugin(box, name, request.config.getoption("backend_setting"))
    return request.getfixturevalue("task_spooler")


@pytest.fixture
def sagemaker(box, need):
    yield from SageMaker(box, need).living()


@pytest.fixture
def oci(box, need):
    yield from Oci(box, need).living()


@pytest.fixture
def old_oci(box, need):
    yield from Oci(box, need, old_sdk=True).living()
