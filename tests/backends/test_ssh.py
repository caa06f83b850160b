"""`--on ssh`, against real sshd servers that share no folder."""

import json
import os
import re
import shutil
import signal
import sys

import psutil
import pytest

from support import clusters
from support.clusters.base import CACHE
from support.sandbox import DIGITS, PACELINE, ROOT, accuracy, wait_for, weights
from support.ssh_hosts import new_key

pytestmark = pytest.mark.cluster

# Rank 0 saves and every rank loads, as in most scripts.
COUNTER = """
    import helpers, os, socket, time
    path = os.path.join(os.environ["PACELINE_OUTPUT_DIR"], "step")
    step = int(open(path).read()) if os.path.exists(path) else 0
    print(socket.gethostname(), "of", os.environ["WORLD_SIZE"], "begins at", step)
    while helpers.rank == 0:
        with open(f"{path}.tmp", "w") as file:
            file.write(str(step := step + 1))
        os.rename(file.name, path)
        time.sleep(0.05)
    helpers.forever()
"""


@pytest.fixture
def three(box, need):
    yield from clusters.Ssh(box, need, count=3).living()


def beginnings(launcher, size, count):
    """Wait for that many in all, and return the steps of the last attempt."""
    launcher.wait_for(f" of {size} begins at", count)
    return re.findall(rf"of {size} begins at (\d+)", launcher.so_far().out)[-size:]


def lose_the_laptop(box):
    for process in box.processes():
        process.kill()
    wait_for(lambda: not box.processes())


def test_digits_survives_a_killed_worker_each_hosts_reboot_and_the_loss_of_the_laptop(box, ssh):
    def goes_on_after(disturb, resumes):
        launcher.wait_for("loss", launcher.so_far().out.count("loss") + 2)
        disturb()
        launcher.wait_for("resumed after epoch", resumes)

    def kill_a_worker():
        workers = (x for x in ssh.hosts[1].processes() if x.environ().get("PACELINE_RUN_ID"))
        pid = str(box.json("status")["workers"][1]["pid"])
        status = {x: open(f"/proc/{x.pid}/status").read() for x in workers}  # noqa: SIM115
        next(x for x, text in status.items() if re.search(rf"NSpid:.*\t{pid}\n", text)).kill()

    options = ("--node-timeout", 4, "--max-restarts", 1, "--code", ROOT / "examples")
    launcher = ssh.start(*options, DIGITS, "--epochs", 200)
    for resumes, fault in enumerate((kill_a_worker, ssh.hosts[1].reboot, ssh.hosts[0].reboot), 1):
        goes_on_after(fault, resumes)
    lose_the_laptop(box)
    wait_for(lambda: ssh.saved("model.pt") and not ssh.leftovers(), "the job to end", pause=0.2)

    assert box.json("status")["state"] == "succeeded"
    logs = box.paceline("logs")
    assert accuracy(logs) >= 0.97 and weights(logs, 2)
    epochs = [int(x) for x in re.findall(r"epoch (\d+)/200", logs.out)]
    assert len(epochs) == len(set(epochs)) >= 197, "no epoch was trained twice"
    kinds = [failure["kind"] for failure in box.json("report")["failures"]]
    assert kinds == ["signal", "node-lost", "node-lost"] and "warning: turned" not in logs.err


def test_a_host_of_no_use_is_named_with_its_remedy_and_nothing_is_made(box, ssh):
    def complaint(*options):
        said = box.refused("run", *ssh.options(*options, "train.py"))
        assert not ssh.leftovers() and not list(box.root.glob("disks/*/user/.paceline"))
        assert "host0" not in said.replace("host0 cannot reach", "") or "port" in said
        return said

    box.script("")
    host, known = ssh.hosts[1], ssh.site.known_hosts.read_text()
    host.power_off()
    assert re.search("host1 cannot be reached .*Connection refused.* ssh -F", complaint())
    host.boot()

    authorized = (host.etc / "authorized").read_text()
    (host.etc / "authorized").write_text("")
    assert re.search("host1 asks for a password.*ssh-copy-id", complaint())
    (host.etc / "authorized").write_text(authorized)

    other = known.replace(host.key, new_key(box.root / "other"))
    for text, said in (
        (other, "has changed.*ssh-keygen -f"),
        (known.split("\n")[0], "is not known"),
    ):
        ssh.site.known_hosts.write_text(text)
        assert re.search(f"the key of host1 {said}", complaint())
        assert ssh.site.known_hosts.read_text() == text
    ssh.site.known_hosts.write_text(known)

    (ssh.hosts[0].home / "python").symlink_to(sys.executable)
    assert re.search(
        r"host1 has no Python \(~/python\).*--python", complaint("--python", "~/python")
    )

    (host.home / "file").touch()
    assert "user/file is not a folder" in complaint("-o", "folder=file/runs")

    rule = "ip saddr 10.9.0.0/24 tcp flags == syn reject with tcp reset"
    wall = f"table inet wall {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}\n"
    for walled, caller in (ssh.hosts, ssh.hosts[::-1]):
        walled.machine.run("nft -f -", wall)
        blocked = rf"{caller.name} cannot reach port \d+ of {walled.name} .*Open all TCP ports"
        assert re.search(blocked, complaint())
        assert re.search(blocked, json.dumps(box.json("doctor", *ssh.on, code=1)))
        walled.machine.run("nft delete table inet wall")


def test_doctor_examines_the_hosts(box, ssh):
    said = " ".join(box.paceline("doctor", *ssh.on, "--all-reduce").out.split())
    assert "the others reach it at 10.9.0.2" in said and "2 ranks on 2 nodes agree" in said
    assert not list(box.root.glob("disks/*/user/.paceline/*"))


def test_a_range_starts_without_a_host_takes_it_in_and_is_scaled(box, three):
    box.script(COUNTER)
    three.hosts[0].power_off()
    launcher = three.start("--nodes", "1:3", "train.py")
    launcher.wait_for("The job starts without this host")
    beginnings(launcher, 2, 2)
    three.until(lambda status: "host0 cannot be reached" in json.dumps(status))
    three.hosts[0].boot()
    steps = beginnings(launcher, 3, 3)
    assert len(set(steps)) == 1 and int(steps[0]), "all have rank 0's checkpoint"

    before = launcher.so_far().out.count(" of 1 begins")
    box.paceline("scale", launcher.run_id, 1)
    beginnings(launcher, 1, before + 1)
    wait_for(lambda: not three.hosts[0].processes()[1:] and not three.hosts[2].processes()[1:])
    box.paceline("scale", launcher.run_id, 3)
    assert len(set(beginnings(launcher, 3, 6))) == 1
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


def test_the_first_host_is_lost_with_its_disk_out_of_reach_and_comes_back(box, three):
    box.script(COUNTER)
    launcher = three.start("--nodes", "2:3", "--node-timeout", 4, "train.py")
    beginnings(launcher, 3, 3)
    copy = three.hosts[1].disk / "work/step"
    wait_for(lambda: copy.exists() and int(copy.read_text()) > 20, "a copy on the second host")
    three.hosts[0].power_off()
    steps = beginnings(launcher, 2, 2)
    assert len(set(steps)) == 1 and int(steps[0]) > 20
    three.hosts[0].boot()
    assert len(set(beginnings(launcher, 3, 6))) == 1
    assert list(three.hosts[0].disk.glob("work/paceline-replaced/*/step"))
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


def test_a_run_that_is_continued_after_a_take_over_goes_on_from_the_newer_files(box, three):
    box.script(COUNTER)
    launcher = three.start("--nodes", "2:3", "--node-timeout", 4, "train.py")
    beginnings(launcher, 3, 3)
    three.hosts[0].power_off()
    beginnings(launcher, 2, 2)
    old, new = (host.disk / "work/step" for host in three.hosts[:2])
    behind = int(old.read_text()) if old.exists() else 0
    wait_for(lambda: new.exists() and int(new.read_text()) > behind + 20, "newer files")
    box.paceline("stop", launcher.run_id, code=None)
    three.hosts[0].boot()
    launcher.finish(143)
    reached = new.read_text()
    second = box.background(PACELINE, "restart")
    assert set(beginnings(second, 3, 3)) == {reached}
    box.paceline("stop", second.run_id)
    second.finish(143)


def test_with_no_connection_the_job_goes_on_and_a_stop_arrives_later(box, ssh):
    box.script(COUNTER)
    id = ssh.detach("train.py")
    wait_for(lambda: ssh.saved("step"))
    lose_the_laptop(box)
    ssh.site.laptop.run("ip link set fabric down")
    assert "host0 cannot be reached" in box.paceline("status").out
    assert "The job may still run" in box.paceline("stop", id, code=2).err
    assert "To forget it" in box.paceline("rm", "--force", id, code=2).err
    step = int(ssh.saved("step")[0].read_text())
    wait_for(lambda: int(ssh.saved("step")[0].read_text()) > step)
    ssh.site.laptop.run("ip link set fabric up")
    assert box.json("wait", code=143)["state"] == "stopped"


def test_a_long_log_is_fetched_whole_before_it_is_shown(box, ssh):
    box.script("""
        import helpers, os
        os.chdir(os.environ["PACELINE_OUTPUT_DIR"])
        helpers.until("go")
        for number in range(100_000):
            print(number, "x" * 200)
        helpers.forever()
    """)
    id = ssh.detach("--nodes", 1, "train.py")
    lose_the_laptop(box)
    wait_for((ssh.hosts[0].disk / "work").exists)
    (ssh.hosts[0].disk / "work/go").touch()
    (log,) = wait_for(lambda: list(ssh.hosts[0].home.glob(".paceline/*/node-*.log")))
    wait_for(lambda: b"] 99999 x" in log.read_bytes(), pause=0.2)
    assert len(box.paceline("logs").lines()) == 100_000
    box.paceline("stop", id)


def test_a_lone_host_goes_on_after_a_reboot_unless_that_was_long_ago(box, ssh):
    box.script(COUNTER)
    launcher = ssh.start("--nodes", 1, "--join-timeout", "10m", "train.py")
    launcher.wait_for("not used: host1")
    wait_for(lambda: ssh.saved("step"))
    ssh.hosts[0].reboot()
    assert int(beginnings(launcher, 1, 2)[0])
    lose_the_laptop(box)
    ssh.hosts[0].reboot()
    for path in ssh.hosts[0].home.glob(".paceline/*/*"):
        os.utime(path, (0, path.stat().st_mtime - 601))
    assert box.json("wait", code=1)["attempts"] == 2 and box.json("why")["kind"] == "node-lost"


def test_no_secret_or_process_stays_and_code_travels_only_when_it_has_changed(box, ssh):
    def sent_by(*arguments, **more):
        def counter():
            link = box.execute("ip", "-s", "-j", "link", "show", "fabric").out
            return json.loads(link)[0]["stats64"]["tx"]["bytes"]

        before = counter()
        box.paceline(*arguments, **more)
        return counter() - before

    def secrets_on_disk():
        files = (path for path in box.root.rglob("*") if path.is_file())
        return [x for x in files if any(word.encode() in x.read_bytes() for word in hidden)]

    box.env["KEY"] = os.urandom(8).hex()
    (box.work / "weights").write_bytes(os.urandom(2 << 20))
    box.script("import helpers, os\nprint('up', os.environ['KEY'])\nhelpers.forever()")
    assert sent_by("run", *ssh.on, "--detach", "--secret", "KEY", "train.py") > 4 << 20
    wait_for(lambda: box.paceline("logs").out.count("up ***") == 2)
    (run,) = box.home.glob("runs/*")
    hidden = json.loads((run / "private.json").read_text()).values()
    lines = [" ".join(x.info["cmdline"] or ()) for x in psutil.process_iter(["cmdline"])]
    assert not [line for line in lines if any(word in line for word in hidden)]
    assert secrets_on_disk() == [run / "private.json"]

    for process in ssh.hosts[1].processes():
        if "boot.py" in " ".join(process.cmdline()):
            process.send_signal(signal.SIGSTOP)
    box.paceline("stop", "--now", run.name)
    assert not ssh.leftovers() and not secrets_on_disk()

    box.script("import os\nraise SystemExit(os.path.getsize('weights') >> 20)")
    assert sent_by("restart") < 200 << 10
    box.paceline("wait", code=2)
    assert not ssh.leftovers() and not secrets_on_disk()
    box.paceline("rm", *(x["id"] for x in box.json("ls")))
    assert not list(box.root.glob("disks/*/user/.paceline/*"))


def test_deepspeed_starts_the_hosts_of_its_hostfile_and_torchrun_those_of_a_target(box, ssh):
    box.script("""
        import os, sys
        names = "RANK WORLD_SIZE CROSS_RANK LOCAL_SIZE CUDA_VISIBLE_DEVICES NCCL_X KEY".split()
        print(*sys.argv[1:], *map(os.environ.get, names), os.path.basename(os.getcwd()))
    """)
    box.write("hosts", "host0 slots=1\r\n\r\nhost1 slots=3 # the big one\r\n")
    box.write(".deepspeed_env", 'KEY="a b"')
    call = ("deepspeed", "-H", "hosts", "--exclude", "host1:1", *ssh.config, "train.py")
    expected = [
        "--local_rank=0 0 3 0 1 0 x a b code",
        "--local_rank=0 1 3 1 2 0,2 x a b code",
        "--local_rank=1 2 3 1 2 0,2 x a b code",
    ]
    for command in (call, ("restart",)):
        printed = box.paceline(*command, env={"NCCL_X": "x"}).out
        assert sorted(re.findall("--local.*", printed)) == expected

    for host in ssh.hosts:  # as on a shared disk
        shutil.copytree(box.work, host.disk / "work")
    target = (
        f'backend = "ssh"\noption = {{hosts = ["host0", "host1"], config = "{ssh.site.config}"}}'
    )
    box.write("paceline.toml", f"[targets.lab]\n{target}")
    teed = box.paceline("torchrun", "--on", "lab", "--nproc-per-node", 2, "--tee", 1, "train.py")
    assert sorted(teed.out.splitlines(), key=lambda line: line.split(":")[1]) == [
        f"[default{rank % 2}]:{rank} 4 None None  None None work" for rank in range(4)
    ]


def test_hosts_with_condas_python_which_is_built_for_an_old_libc(box, ssh, need):
    python = f"{CACHE}/old-torch/bin/python"
    need(os.path.exists(python), "tests/testbeds/old-torch.sh")
    box.script("""
        import shutil, subprocess, os
        print(shutil.which("python"))
        print(subprocess.getoutput(f"ls -l /proc/{os.getpid()}/fd").count("memfd:paceline") > 0)
    """)
    lines = ssh.run("--python", python, "train.py").lines(1)
    assert lines == [python, "True"], "with memory for snapshots"


def test_an_agent_that_cannot_start_ends_the_job_with_its_words(box, ssh):
    box.script("")
    ssh.run("train.py")
    (boot,) = ssh.hosts[1].home.glob(".paceline/*/agent-*/paceline/agent/boot.py")
    boot.write_text("raise SystemExit('a damaged disk')")
    assert "the agent on host1 ended: a damaged disk" in ssh.run("train.py", code=None).err
    assert box.json("status")["state"] == "failed"


def test_an_interrupted_submission_leaves_nothing(box, ssh):
    box.script("")
    with (ssh.hosts[1].home / ".bashrc").open("a") as file:
        file.write("touch ~/arrived; cat > /dev/null\n")
    launcher = box.background(PACELINE, "run", *ssh.on, "train.py")
    wait_for((ssh.hosts[1].home / "arrived").exists)
    os.kill(launcher.pid, signal.SIGINT)
    launcher.finish(130)
    assert not list(box.home.glob("runs/*")) and not box.processes()
