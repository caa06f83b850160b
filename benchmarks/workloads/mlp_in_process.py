"""DDP under NVIDIA's in-process restart. A spare takes a dead rank's place, and a survivor's state.

The arguments are the numbers of workers and of spares. This process forks them, and serves their
store, so that rank 0 may die too. Each builds its model before it is needed, and keeps it.
"""

import ctypes
import gc
import multiprocessing
import os
import socket
import sys
from datetime import timedelta

import torch
import torch._dynamo
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess.rank_assignment import FillGaps, MaxActiveWorldSize
from torch.nn.parallel import DistributedDataParallel

import mlp
import progress

WORKERS, SPARES = map(int, sys.argv[1:])
HOST, POLL = "127.0.0.1", timedelta(milliseconds=10)
PR_SET_CHILD_SUBREAPER = 36


class OutsideStore(inprocess.store.TCPStore):
    TCP_STORE_HOST_RANK = -1


def copy_the_newest_state(model, optimizer, steps):
    everyone = [torch.zeros_like(steps) for _ in range(WORKERS)]
    dist.all_gather(everyone, steps)
    newest = int(torch.stack(everyone).argmax())
    if not everyone[newest]:
        return
    for parameter in model.parameters():
        state = optimizer.state[parameter]
        if not state:
            state["exp_avg"], state["exp_avg_sq"] = (torch.empty_like(parameter) for _ in range(2))
        state["step"] = everyone[newest].float()
        for tensor in (parameter.detach(), state["exp_avg"], state["exp_avg_sq"]):
            dist.broadcast(tensor, newest)
    steps.copy_(everyone[newest])


def train(model, optimizer, steps, store, call: inprocess.CallWrapper = None):
    store = dist.PrefixStore(f"training/{call.iteration}", store)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=WORKERS)
    copy_the_newest_state(model, optimizer, steps)
    parallel = DistributedDataParallel(model, init_sync=False)
    for step in range(int(steps), progress.STEPS):
        mlp.find_gradients(parallel, step)
        with call.atomic():
            mlp.update(optimizer, step)
            steps += 1
    progress.log_weights(model.parameters())


def work(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORKERS + SPARES))
    wrapper = inprocess.Wrapper(
        store_factory=OutsideStore,
        store_kwargs={"host_name": HOST, "port": port},
        rank_assignment=inprocess.Compose(MaxActiveWorldSize(WORKERS), FillGaps()),
        monitor_thread_interval=POLL,
        monitor_process_interval=POLL,
        progress_watchdog_interval=POLL,
        last_call_wait=timedelta(0),
    )
    model, optimizer = mlp.build()
    gc.freeze()  # a restart collects garbage, which is slow among all that torch has imported
    wrapper(train)(model, optimizer, torch.tensor(0), dist.TCPStore(HOST, port))


ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # for the monitors, which detach
listener = socket.create_server((HOST, 0))
port, fork = listener.getsockname()[1], multiprocessing.get_context("fork")
processes = [fork.Process(target=work, args=(rank, port)) for rank in range(WORKERS + SPARES)]
for process in processes:
    process.start()
server = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
for process in processes:
    process.join()
