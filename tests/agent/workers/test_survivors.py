"""After a failure, a restart waits for the survivors that save, and for no others.

A handler that has begun gets `--grace`, here an hour. So a test that ends has not waited for it.
"""

import os
import signal
from types import SimpleNamespace

import pytest

from paceline.agent.workers.leftovers import Leftovers
from support.sandbox import is_alive, wait_for

PATIENT = ("--grace", "1h")

# Ranks 0 and 1 outlive rank 2, and their handlers wait for each other in different groups.
DEADLOCK = """
    import helpers, os, signal, sys, threading, time
    import torch.distributed as dist

    dist.init_process_group("gloo")
    pairs = [dist.new_group([0, 1]) for _ in range(2)]

    def upload():
        time.sleep(1)  # far longer than a deadlock lasts
        helpers.mark("uploaded")

    def handler(*_):
        {before}
        try:
            dist.barrier(pairs[{group}])
        except RuntimeError:
            print("freed")
        else:
            print("met")
        sys.exit(0)

    signal.signal(signal.SIGTERM, handler)
    helpers.mark(f"ready{{helpers.rank}}")
    if helpers.rank == 2:
        helpers.until("ready0", "ready1")
        os.kill(os.getpid(), signal.SIGKILL)
    helpers.forever()
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("--procs", 3), ("--nodes", 3)], ids=["one-node", "three"])
def test_a_deadlock_of_handlers_is_broken_so_that_rank_0_can_save(box, layout):
    box.script(DEADLOCK.format(before="pass", group="helpers.rank"))
    result = box.run(*layout, *PATIENT, "train.py", code=137, timeout=90)
    assert (result.lines(0), result.lines(1)) == (["freed"], [])
    assert box.json("why")["rank"] == 2 and "cut off" not in result.err


def test_a_handler_that_interrupts_the_runners_message_does_not_hide_a_deadlock(box):
    """Lightning puts the old handler back as it fails, which the runner tells the agent."""
    interrupted = """
    def write(fd, data, real=os.write):
        written = real(fd, data)
        if b'"handler"' in data:
            helpers.mark("ready1")
            os.read(signals, 1)
        return written

    signal.signal(signal.SIGTERM, handler)
    if helpers.rank == 1:
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        os.write = write
    signal.signal(signal.SIGTERM, handler)
"""
    script = DEADLOCK.format(before="pass", group="helpers.rank")
    box.script(script.replace("\n    signal.signal(signal.SIGTERM, handler)\n", interrupted))
    assert box.run("--procs", 3, *PATIENT, "train.py", code=137, timeout=90).lines() == ["freed"]


def test_a_thread_that_uploads_is_waited_for_in_a_deadlock(box):
    before = "if helpers.rank == 1: threading.Thread(target=upload).start()"
    box.script(DEADLOCK.format(before=before, group="helpers.rank"))
    box.run("--procs", 3, *PATIENT, "train.py", code=137, timeout=90)
    assert (box.work / "uploaded").exists()


@pytest.mark.slow
def test_a_rank_may_wait_for_one_that_saves_on_another_node(box):
    box.script(DEADLOCK.format(before="if helpers.rank == 0: upload()", group=0))
    result = box.run("--nodes", 3, *PATIENT, "train.py", code=137, timeout=90)
    assert result.lines(0) == result.lines(1) == ["met"]


BUSY = """
    import ctypes, hashlib, helpers, os, signal, time

    def spin():  # as CUDA does in `loss.item()`, while NCCL waits for a dead peer
        libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        libc.pthread_spin_lock(lock)

    def work(data=bytes(1 << 24)):
        end = time.monotonic() + 3.5
        while time.monotonic() < end:
            hashlib.sha256(data)

    def compress():  # it is one call, of several seconds
        with open("model.bin", "wb") as file:
            file.write(hashlib.pbkdf2_hmac("sha256", b"", b"", rounds_a_second * 4))

    began = time.monotonic()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)
    rounds_a_second = int(100_000 / (time.monotonic() - began))
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(True))
    helpers.mark(f"ready{{helpers.rank}}")
    if helpers.rank == 1:
        helpers.until("ready0")
        os.kill(os.getpid(), signal.SIGKILL)
    while not signals:
        time.sleep(0.001)
    {then}
    print("finished")
"""


@pytest.mark.parametrize(
    "then, lines",
    [("spin()", []), *((x, ["finished"]) for x in ("work()", "compress()", "time.sleep(3.5)"))],
)
def test_a_survivor_that_spins_in_one_call_is_not_waited_for(box, then, lines):
    box.script(BUSY.format(then=then))
    assert box.run("--procs", 2, *PATIENT, "train.py", code=137, timeout=90).lines() == lines


@pytest.mark.parametrize("closes", [True, False])
def test_a_survivors_teardown_is_waited_for_only_if_it_has_a_file_to_flush(box, closes):
    box.script(f"""
        import helpers, os, signal, sys, time

        class Writer:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep({999 if closes else 0.5})
                write(self.fd, b" and its index")

        def save(*_):
            sys.held = Writer()
            sys.held.fd = os.open("saved", os.O_WRONLY | os.O_CREAT)
            os.write(sys.held.fd, b"state")
            if {closes}:
                os.close(sys.held.fd)
            sys.exit(0)

        if helpers.rank == 1:
            helpers.until("ready")
            raise ValueError
        signal.signal(signal.SIGTERM, save)
        helpers.mark("ready")
        helpers.forever()
    """)
    box.run("--procs", 2, *PATIENT, "train.py", code=1, timeout=90)
    assert (box.work / "saved").read_text() == ("state" if closes else "state and its index")


def test_a_dead_workers_children_end_while_a_survivor_still_saves(box):
    box.script("""
        import helpers, os, signal, sys
        from torch.utils.data import DataLoader

        def save(*_):
            helpers.mark("saving")
            helpers.until("go")
            sys.exit(0)

        class Data:
            def __len__(self):
                return 9

            def __getitem__(self, index):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                helpers.mark("loader")
                helpers.forever()

        if helpers.rank == 0:
            signal.signal(signal.SIGTERM, save)
        elif os.fork():
            batches = iter(DataLoader(Data(), num_workers=1, persistent_workers=True))
        else:
            helpers.mark("child")
            helpers.forever()
        helpers.mark(f"rank{helpers.rank}")
        helpers.forever()
    """)
    launcher = box.start("--procs", 2, *PATIENT, "train.py")
    orphans, saver = [box.marked("loader"), box.marked("child")], box.marked("rank0")
    os.kill(box.marked("rank1"), signal.SIGKILL)
    box.marked("saving")
    wait_for(lambda: not any(map(is_alive, orphans)), "the orphans to end")
    assert is_alive(saver)
    box.mark("go")
    launcher.finish(137)


@pytest.mark.slow
def test_a_loader_that_is_just_starting_does_not_run_the_scripts_handler(box):
    box.script("""
        import os, signal
        from torch.utils.data import DataLoader, _utils

        signal.signal(signal.SIGTERM, lambda *_: print("saved by a loader"))
        _utils.signal_handling._set_worker_signal_handlers = lambda: os.kill(os.getpid(), 15)
        batches = iter(DataLoader(range(9), num_workers=1))
        print("ready")
        try:
            next(batches)
        except RuntimeError:
            print("it ended")
    """)
    assert box.run("train.py").lines() == ["ready", "it ended"]


@pytest.mark.slow
def test_lightnings_handler_holds_no_restart_and_rank_0_still_saves(box):
    """Ranks 1 and 3 hang in spite of that handler, while rank 0 waits for them in `backward`."""
    box.script("""
        import helpers, os, signal
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch, index):
                loss = self.layer(batch).sum()
                if index == 3 and helpers.rank == 0:
                    self.layer.bias.register_hook(lambda _: helpers.mark("rank0"))
                elif index == 3 and helpers.rank == 2:
                    helpers.until("rank0", "rank1", "rank3")
                    os.kill(os.getpid(), signal.SIGKILL)
                elif index == 3:
                    helpers.mark(f"rank{helpers.rank}")
                    helpers.forever()
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        class Saver(lightning.Callback):
            def on_exception(self, trainer, *_):
                helpers.mark(f"saved{helpers.rank}")

        trainer = lightning.Trainer(
            strategy="ddp", devices=4, logger=False, callbacks=Saver(), max_epochs=1
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(99, 2)))
    """)
    result = box.run("--procs", 4, *PATIENT, "train.py", code=137)
    assert (box.work / "saved0").exists() and "cut off" not in result.err


def test_no_leftover_is_signalled_while_it_may_be_a_new_spare_worker(box):
    process = box.background("sleep", 600).process
    children = SimpleNamespace(leftovers=lambda: [process.pid], forking={"a template"})
    assert Leftovers(children, []).sweep(overdue=False, wrapped_overdue=False)
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == -signal.SIGUSR1
    process, children.forking = box.background("sleep", 600).process, set()
    Leftovers(children, []).sweep(overdue=False, wrapped_overdue=False)
    assert process.wait() == -signal.SIGTERM
