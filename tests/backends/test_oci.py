"""OCI's logs, and `-o patch`, through the real SDK against the stand-in."""

import json
import re
import time

import pytest

from support.clouds import oci as oci_service
from support.clouds.service import THROTTLED, RefusalError, golden
from support.clusters.base import skip_without_the_vendors_data
from support.sandbox import ROOT, wait_for

cluster = pytest.mark.cluster
OCI = ("--on", "oci", "--image", "x", *oci_service.SETTINGS)


def end_unseen(oci, *arguments):
    """Run a job to its end, an hour ago, while no command looks."""
    id = oci.detach(*arguments, "train.py")
    wait_for(lambda: any('"verdict"' in line["text"] for line in oci.log))
    wait_for(lambda: oci.get_job_run(None, *oci.runs, None).get("timeFinished"))
    wait_for(lambda: all(line["due"] < time.time() for line in oci.log))
    oci.turn_back_time(3600)
    return id


@cluster
def test_logs_that_one_command_could_not_read_come_later_with_the_agents_verdict(box, oci):
    box.script("print('all of it')\nraise SystemExit(7)")
    end_unseen(oci)
    oci.faults["search_logs"] = [RefusalError(403, "Forbidden", "not now")] * 99
    assert box.json("status")["exit_code"] == 1 and box.json("why")["kind"] == "platform"
    assert "the logs cannot be read" in box.paceline("logs").err
    oci.faults.clear()
    logs = box.paceline("logs")
    assert logs.lines() == ["all of it"] and "FAILED" not in logs.err and "missing" not in logs.err
    assert box.json("why")["kind"] == "exit" and box.json("ls")[0]["exit_code"] == 7
    asked = len(oci.requests)
    box.paceline("status")
    assert len(oci.requests) == asked


@cluster
def test_a_log_group_in_another_compartment(box, oci):
    box.script("print('found')")
    oci.log_compartment = "ocid1.compartment.oc1..logs"
    oci.faults["get_log_group"] = [THROTTLED]
    end_unseen(oci)
    assert box.paceline("logs").lines() == ["found"]
    oci.faults["get_log_group"] = [RefusalError(404, "NotAuthorizedOrNotFound", "no")]
    states = {x["check"]: x["state"] for x in box.json("doctor", *oci.on)["findings"]}
    assert states["logs"] == "warning"


@cluster
def test_a_full_reply_with_no_next_page_is_not_taken_for_all(box, oci):
    box.script("for number in range(1500):\n    print(number)")
    oci.pages_its_logs = False
    end_unseen(oci)
    assert box.paceline("logs").lines() == list(map(str, range(1500)))


@cluster
def test_a_run_that_oci_has_forgotten_is_over_but_not_one_that_is_hidden(box, oci):
    box.script("")
    oci.forced = {"lifecycleState": "IN_PROGRESS"}
    oci.detach("train.py")
    oci.runs.clear()
    assert box.json("status")["exit_code"] is None, "a new run may not be known everywhere yet"
    (handle,) = box.home.glob("runs/*/handle.json")
    handle.write_text(json.dumps({**json.loads(handle.read_text()), "sent": time.time() - 3600}))
    oci.faults["list_job_runs"] = [RefusalError(404, "NotAuthorizedOrNotFound", "no")] * 9
    assert box.json("status")["exit_code"] is None
    oci.faults.clear()
    assert box.json("status")["state"] == "failed" and "no longer" in box.json("why")["message"]


@pytest.mark.parametrize("mode", ["multi-node", "classic"])
def test_the_manuals_patch_reaches_the_job_and_its_runs(box, mode):
    skip_without_the_vendors_data()
    box.script("")
    box.write(
        "patch.yaml", re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/oci.md").read_text())[1]
    )
    options = ("--nodes", 2, f"-omode={mode}", "-opatch=patch.yaml", "--dry-run", "--json")
    job, *runs = json.loads(box.run(*OCI, *options, "train.py").out)
    oci_service.check(job, "CreateJobDetails", golden("oci_job_models"))
    assert all(x["definedTags"] == {"Finance": {"CostCenter": "42"}} for x in (job, *runs))


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        ("freeFormTag: {a: b}", "no key freeFormTag. Did you mean 'freeformTags'"),
        ("freeform_tags: {a: b}", "Did you mean 'freeformTags'"),
        ("freeformTags: {a: 1}", "freeformTags.a must be text"),
        (
            "jobInfrastructureConfigurationDetails: {blockStorageSizeInGb: 9}",
            "Details.blockStorageSizeInGb. Did you mean 'blockStorageSizeInGBs'",
        ),
        ("jobStorageMountConfigurationDetailsList: [{storageType: DISK}]", "FILE_STORAGE"),
        ("jobEnvironmentConfigurationDetails: {cmd: [x]}", "cannot change cmd"),
        ("jobConfigurationDetails: null", "cannot change"),
        ("- a list", "a patch must be a mapping"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_patch_is_refused_by_the_sdks_model(box, patch, said):
    box.script("")
    box.write("patch.yaml", patch)
    complaint = box.refused("run", *OCI, "-opatch=patch.yaml", "--dry-run", "train.py")
    assert said in complaint and "patch.yaml: " in complaint
