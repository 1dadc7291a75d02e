"""Runs a test's body on real ranks, in processes that are started once for the whole suite.

    @on(1, 3, "2x2")
    def test_something(mesh, tmp_path): ...

Each world is a number of ranks or "RxS", a replicate-by-shard mesh. The other arguments are
ordinary fixtures and parameters, and are pickled. Every run has a process group of its own.
Three ranks talk over sockets, as on several hosts, and the other worlds through shared memory.

A world such as "sim 2" is on simulated GPUs, and "gpu 2" on real ones. `on_both` runs a body on
CPUs and, among the long tests, on simulated GPUs too.
"""

import faulthandler
import functools
import gc
import importlib
import inspect
import math
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard.distributed import groups
from fshard.distributed.job import make_mesh
from fshard.distributed.transport import c10d

from support import real_gpus, simulator

WORLDS = (1, 2, 3, 4, "2x2")
PATIENCE = 400
GRACE = 1
"""How many seconds the other ranks get after one has failed."""
DEVICE = torch.device("cpu")
"""In a worker, the device of the mesh that the running body was given."""
_workers = {"": [], "sim": [], "gpu": []}


def long(*values):
    """A case of `parametrize` that is left to `make test-long`."""
    return pytest.param(*values, marks=pytest.mark.long)


def on(*worlds):
    def decorate(body):
        @functools.wraps(body)
        def test(world, **kwargs):
            run(world, test, **kwargs)

        _, *others = inspect.signature(body).parameters.values()
        world = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([world, *others])
        test.body = body
        # Where a 2x2 mesh is tried, two or four ranks in a line are among the long tests.
        marked = [long(x) if x in (2, 4) and "2x2" in worlds else x for x in worlds]
        return pytest.mark.parametrize("world", marked)(test)

    return decorate


def on_both(*worlds, quick=None):
    """`on`, and the same on simulated GPUs. Of those, only the world `quick` is in `make test`."""
    twins = [
        pytest.param(f"sim {world}", marks=[] if world == quick else pytest.mark.long)
        for world in worlds
    ]
    return on(*worlds, *twins)


def run(world, fn, *args, **kwargs):
    """`fn(mesh, *args, **kwargs)` on each rank of `world`; the results by rank."""
    kind, _, grid = str(world).rpartition(" ")
    if kind == "sim":
        need_simulator()
    sizes, workers = [int(size) for size in grid.split("x")], _workers[kind]
    axes = dict(zip(("replicate", "shard")[-len(sizes) :], sizes, strict=True))
    count = sizes[0] * sizes[1] if len(sizes) == 2 else sizes[0]
    while len(workers) < count:
        workers.append(_start(kind, len(workers)))
    with tempfile.TemporaryDirectory() as folder:
        job = (fn.__module__, fn.__name__, args, kwargs, axes, kind, count, folder)
        for rank, (_, pipe) in enumerate(workers[:count]):
            pipe.send_bytes(pickle.dumps((rank, *job)))
        return _collect(*zip(*workers[:count], strict=True))


def need_simulator():
    if obstacle := simulator.obstacle():
        pytest.skip(obstacle)
    simulator.library()


def _collect(processes, pipes):
    results, failures, waiting = {}, [], list(pipes)
    deadline = time.monotonic() + PATIENCE
    while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
        waiting.remove(ready[0])
        rank = pipes.index(ready[0])
        try:
            ok, value = pickle.loads(ready[0].recv_bytes())
        except (EOFError, ConnectionError):
            ok, value = False, "the process died"
        results[rank] = value
        if not ok:
            failures.append(f"rank {rank}: {value}")
            deadline = min(deadline, time.monotonic() + GRACE)
    if failures or waiting:
        hung = [pipes.index(pipe) for pipe in waiting]
        for rank in [] if failures else hung:
            os.kill(processes[rank].pid, signal.SIGUSR1)  # It prints where its threads are.
            time.sleep(0.2)
        stop()
        pytest.fail(failures[0] if failures else f"ranks {hung} did not finish", pytrace=False)
    return [results[rank] for rank in range(len(pipes))]


def _start(kind, rank):
    # Importing may start CUDA, which does not survive a fork.
    context = multiprocessing.get_context("spawn" if kind == "gpu" else "forkserver")
    backend = real_gpus.backend() if kind == "gpu" else "nccl"
    context.set_forkserver_preload(["fshard", "torch._dynamo", "transformers.modeling_utils"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, kind, rank, backend))
    process.start()
    theirs.close()
    return process, ours


def stop():
    for workers in _workers.values():
        while workers:
            process, _ = workers.pop()
            process.kill()
            process.join()


def _serve(pipe, kind, rank, backend):
    faulthandler.register(signal.SIGUSR1)
    groups.BACKENDS["cuda"] = backend
    if backend == "gloo":  # On GPU tensors it takes one message at a time.
        c10d.LATENCY_BYTES, c10d._FEW_HOPS = math.inf, 0
    if kind == "sim":
        simulator.install(9)
    if kind == "gpu":
        os.environ.update(real_gpus.environment(rank))
    gc.freeze()  # Collections then skip the million objects that the imports made.
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            outcome = pickle.dumps((True, _perform(*pickle.loads(message))))
        except BaseException:
            outcome = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(outcome)


def _drop_last_run():
    """A gloo group polls until it is collected. Hundreds would pile up, and slow every test."""
    if dist.is_initialized():
        dist.destroy_process_group()
    make_mesh._newest.clear()
    make_mesh._made.clear()
    gc.collect()
    gc.freeze()


def _perform(rank, module, name, args, kwargs, axes, kind, count, folder):
    global DEVICE
    fn = getattr(importlib.import_module(module), name)
    _drop_last_run()
    os.environ.update(LOCAL_RANK=str(rank), FSHARD_SHARED_MEMORY=str(int(count != 3)))
    backend = f"cpu:gloo,cuda:{groups.BACKENDS['cuda']}" if kind else "gloo"
    store = dist.FileStore(os.path.join(folder, "store"), count)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    mesh = fshard.make_mesh(axes, device="cuda" if kind else "cpu", timeout=PATIENCE)
    DEVICE = mesh.device
    return getattr(fn, "body", fn)(mesh, *args, **kwargs)
