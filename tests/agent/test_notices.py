"""`--on-event` and `--notify`, against a receiver on loopback."""

import base64
import http.server
import json
import signal
import threading

import pytest

from paceline.agent.formats import events
from paceline.agent.notices import forms
from paceline.agent.notices.selection import NoticeWriter
from support.sandbox import wait_for

HOSTILE = "$(touch owned) `touch owned` <!channel> @everyone ``` *x* \x1b[2J"
FAILS_ONCE = f"""
    import os, helpers
    assert "PACELINE_NOTIFY" not in os.environ
    if helpers.attempt == 0 and helpers.rank == int(os.environ["WORLD_SIZE"]) - 1:
        raise ValueError({HOSTILE!r} + os.environ.get("KEY", ""))
    helpers.mark(f"up-{{helpers.attempt}}")
"""


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answers.wait()
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.status, server.answers = [], 200, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/hook/a-generated-key"
        server.handle_error = lambda *_: None
        server.answers.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.answers.set()
        server.shutdown()


def logged(box):
    return [json.loads(line) for line in (box.work / "events").read_text().splitlines()]


def kinds(notices):
    return [x["event"] for x in notices]


def test_a_command_and_an_address_get_each_event_once_and_no_secret_is_kept(box, receiver):
    box.script(FAILS_ONCE)
    options = ("--on-event", "cat >> events", "--notify", receiver.url, "--secret", "KEY")
    result = box.run(*options, "--max-restarts", 1, "train.py", env={"KEY": "a-planted-value"})
    found, status = logged(box), box.json("status")
    assert kinds(found) == ["failure", "restart", "succeeded"] and found == receiver.posts
    assert all((x["run"], x["name"]) == (status["id"], "train") for x in found)
    assert found[0]["cause"] == found[1]["cause"] == box.json("why")
    assert f"{HOSTILE}***" in found[1]["text"] and "a-planted-value" not in json.dumps(found)
    assert not (box.work / "owned").exists()
    stored = b"".join(x.read_bytes() for x in box.home.rglob("*") if x.is_file())
    assert b"a-generated-key" not in stored + result.stderr
    assert "never stored" in box.paceline("restart", code=None, env={"KEY": "a-planted-value"}).err


def test_of_two_nodes_only_the_coordinators_tells(box, receiver):
    box.script(FAILS_ONCE)
    line = ("--nodes", 2, "--max-restarts", 1, "--on-event", "cat >> events", "train.py")
    nodes = [
        box.node("--node-rank", n, *line, env={"PACELINE_NOTIFY": receiver.url}) for n in (0, 1)
    ]
    for node in nodes:
        node.finish()
    assert kinds(logged(box)) == kinds(receiver.posts) == ["failure", "restart", "succeeded"]


def test_another_nodes_warning_is_told_too(box):
    box.script("""
        import helpers
        from paceline.train import metric
        metric(loss=float("nan") if helpers.rank else 1)
        helpers.until("events")
    """)
    line = ("--nodes", 2, "--on-event", "cat >> events", "train.py")
    for node in [box.node("--node-rank", n, *line) for n in (0, 1)]:
        node.finish()
    assert kinds(logged(box)) == ["warning", "succeeded"]
    assert "has not been finite since step 1" in logged(box)[0]["text"]


def test_the_second_node_tells_that_the_first_is_lost_for_good(box):
    box.script("import helpers; helpers.mark(f'up-{helpers.rank}'); helpers.forever()")
    line = ("--nodes", 2, "--join-timeout", 5, "--on-event", "cat >> events", "train.py")
    first = box.node("--node-rank", 0, "--nodes", 2, "train.py")
    first.wait_for("framework")
    second = box.node("--node-rank", 1, *line)
    box.marked("up-0"), box.marked("up-1")
    first.signal_all(signal.SIGKILL)
    second.finish(1)
    (notice,) = logged(box)
    assert notice["event"] == "failed" and notice["cause"]["kind"] == "node-lost"


def test_a_hold_and_a_stop_are_told(box):
    box.script(FAILS_ONCE + "    helpers.forever()\n")
    launcher = box.start("--hold", "10m", "--on-event", "cat >> events", "train.py")
    launcher.wait_for("held for")
    box.paceline("restart")
    box.marked("up-1")
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)
    assert kinds(logged(box)) == ["failure", "held", "restart", "stopped"]


def test_receivers_that_hang_delay_no_restart(box, receiver):
    receiver.answers.clear()
    box.script(FAILS_ONCE + "    helpers.until('end')\n")
    command = "until [ -e end ]; do sleep 0.05; done; cat >> events"
    launcher = box.start(
        "--max-restarts", 1, "--on-event", command, "--notify", receiver.url, "train.py"
    )
    box.marked("up-1")
    wait_for(lambda: receiver.posts)
    assert not (box.work / "events").exists()
    receiver.answers.set()
    box.mark("end")
    launcher.finish()
    assert kinds(logged(box)) == ["failure", "restart", "succeeded"]


def test_receivers_that_fail_cost_one_warning_each(box, receiver):
    receiver.status = 404
    box.script(FAILS_ONCE)
    options = ("--on-event", "echo no mail here >&2; exit 3", "--notify", receiver.url)
    result = box.run(*options, "--max-restarts", 1, "train.py")
    assert result.err.count("--on-event exited with 3: no mail here") == 1
    assert result.err.count("--notify could not post: the answer was 404") == 1
    assert len(receiver.posts) == 3


@pytest.mark.parametrize("url", ["ntfy.sh/a-generated-key", "file:///a-generated-key", "http://["])
def test_a_wrong_address_is_refused_and_not_shown(box, url):
    box.script("")
    assert "a-generated-key" not in (error := box.refused("run", "--notify", url, "train.py"))
    assert "--notify" in error and "https://" in error
    assert "PACELINE_NOTIFY" in box.refused("run", "train.py", env={"PACELINE_NOTIFY": url})


def notices_of_failures(count, seconds_apart):
    writer, found = NoticeWriter("1234abcd", "train"), []
    for n in range(count):
        began = events.AttemptBegan(attempt=n, restarts=n, max_restarts=n, nodes=1, world_size=1)
        failure = events.Failure(kind="exit", rank=0, node=0, attempt=n, message=f"exited {n}")
        found += [writer.add(n * seconds_apart, event) for event in (began, failure)]
    return list(filter(None, found))


def test_a_thousand_failures_send_a_handful_and_rare_ones_are_all_sent():
    assert kinds(notices_of_failures(1000, 0.1)) == ["failure", "restart"] * 4
    overnight = notices_of_failures(1000, 60)
    assert kinds(overnight).count("failure") == 11 and "more went untold" in overnight[-2]["text"]
    assert kinds(notices_of_failures(50, 3600)).count("failure") == 50


def post(url, text=HOSTILE):
    return forms.post_for(url, {"event": "failed", "text": text})


def test_the_scripts_text_stays_text_in_each_service():
    slack = json.loads(post("https://hooks.slack.com/services/x").body)
    assert "&lt;!channel&gt;" in slack["text"] and slack["mrkdwn"] is False
    discord = json.loads(post("https://discord.com/api/webhooks/1/x").body)
    assert discord["allowed_mentions"] == {"parse": []} and discord["content"].count("`") == 6
    ntfy = post("https://me:pass%21@ntfy.sh/topic")
    assert ntfy.url == "https://ntfy.sh/topic" and b"\x1b" not in ntfy.body
    assert base64.b64decode(ntfy.headers["Authorization"].split()[1]) == b"me:pass!"
    assert json.loads(post("https://discord.com.example/x").body)["text"] == HOSTILE


def test_a_long_text_fits_each_service():
    text = "\N{FIRE}" * 9999 + "\udc80"
    content = json.loads(post("https://discord.com/api/webhooks/1/x", text).body)["content"]
    assert len(content.encode("utf-16-le")) <= 2 * 2000
    assert len(post("https://ntfy.sh/topic", text).body) <= 4096
