"""Runs a test's body on real ranks, in processes that are started once for the whole suite.

    @on(2, slow("sockets 3"), slow("2x2"))
    def test_something(mesh, tmp_path): ...

The other arguments are ordinary fixtures and parameters, and are pickled. Every run has a process
group of its own.

A world is a number of ranks or "RxS", a replicate-by-shard mesh. A word before it says what carries
the data:

    2            CPU ranks that share memory, as on one host
    "sockets 2"  CPU ranks that send each other their shards, as on several hosts
    "c10d 2"     CPU ranks that pack their buckets as GPUs do, for gloo's own collectives
    "threads 7"  CPU ranks that take turns in the test's own process: `launch(processes=False)`.
                 It starts no process. But ranks share modules, so `mock.patch` must not be used in
                 the body, and there is no `torch.distributed`.
    "sim 2"      simulated GPUs
    "gpu 2"      real GPUs
"""

import contextlib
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
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard.distributed import groups
from fshard.distributed.connections import by_world
from fshard.distributed.job import make_mesh
from fshard.distributed.transport import c10d

from support import real_gpus, simulator

PATIENCE = 400
"""How many seconds a test waits for what should not fail to come."""
GRACE = 1
"""How many seconds the other ranks get after one has failed."""
DEVICE = torch.device("cpu")
"""In a worker, the device of the mesh that the running body was given."""
_HARDWARE = dict.fromkeys(["", "sockets", "c10d", "threads"], "cpu") | {"sim": "sim", "gpu": "gpu"}
_PRELOADED = [
    *("fshard.cli.train.run", "fshard.testing", "torch._dynamo", "pytest", "peft"),
    "transformers.models.llama.modeling_llama",
]
"""Workers are forked from a process that has imported these, so replacing one costs little."""
_workers = {}
"""Each worker's process and the pipe to it, by hardware and rank."""


def slow(*values):
    """A world, or a case of `parametrize`, that `make test` leaves to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def long(*values):
    """A world, or a case of `parametrize`, that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def slow_except(cases, *quick):
    """The values of one parameter, of which `make test` runs only those in `quick`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]


WORLDS = (slow(1), slow(2), "sockets 3", slow("c10d 3"), long(4), slow("2x2"))


class World(NamedTuple):
    kind: str
    grid: str

    @staticmethod
    def parse(world):
        kind, _, grid = str(world).rpartition(" ")
        return World(kind, grid)

    @property
    def hardware(self):
        return _HARDWARE[self.kind]

    @property
    def axes(self):
        sizes = [int(size) for size in self.grid.split("x")]
        return dict(zip(("replicate", "shard")[-len(sizes) :], sizes, strict=True))

    @property
    def size(self):
        return math.prod(self.axes.values())


def on(*worlds):
    """Makes a function of a mesh into a test with a case for each world."""

    def decorate(body):
        @functools.wraps(body)
        def test(world, **kwargs):
            run(world, test, **kwargs)

        _, *others = inspect.signature(body).parameters.values()
        world = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([world, *others])
        test.body = body
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate


def on_both(*worlds, quick=None):
    """`on`, and a case on simulated GPUs for each shape of mesh.

    Such a case is slow, or long if its world is. The one of the shape `quick` is in `make test`.
    """
    twins = {}
    for world in worlds:
        case = world if hasattr(world, "marks") else pytest.param(world)
        grid = World.parse(*case.values).grid
        tier = long if any(mark.name == "long" for mark in case.marks) else slow
        twins.setdefault(grid, tier(f"sim {grid}"))
    if quick is not None:
        twins[str(quick)] = f"sim {quick}"
    return on(*worlds, *twins.values())


def run(world, fn, *args, **kwargs):
    """`fn(mesh, *args, **kwargs)` on each rank of `world`; the results by rank."""
    world = World.parse(world)
    if world.kind == "threads":
        return fshard.launch(_in_turn, fn, args, kwargs, axes=world.axes, processes=False)
    if world.hardware == "sim":
        need_simulator()
    places = [(world.hardware, rank) for rank in range(world.size)]
    for place in places:
        if place not in _workers:
            _workers[place] = _start(*place)
    processes, pipes = zip(*map(_workers.get, places), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        job = (fn.__module__, fn.__name__, args, kwargs, world, folder)
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send_bytes(pickle.dumps((rank, *job)))
            results = _collect(processes, pipes)
        except BaseException:  # Ranks that failed, or are still busy, must not meet the next test.
            _stop(places)
            raise
    _stop(list(filter(_costs_more_than_a_new_one, places)))
    return results


def _in_turn(mesh, fn, args, kwargs):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return getattr(fn, "body", fn)(mesh, *args, **kwargs)


def _costs_more_than_a_new_one(place):
    """Idle gloo groups poll. Few tests need a fifth rank, and torch's caches keep some groups."""
    (_, rank), (process, _) = place, _workers[place]
    threads = list(Path(f"/proc/{process.pid}/task").glob("*"))
    return rank >= 4 or len(threads) > 60


@contextlib.contextmanager
def expecting_a_death(rank=r"\d+"):
    """Around a `run` in which a rank is killed. The others get time to finish."""
    with (
        mock.patch(f"{__name__}.GRACE", PATIENCE),
        pytest.raises(pytest.fail.Exception, match=f"rank {rank}: the process died"),
    ):
        yield


def in_a_new_process(fn, *args):
    """`fn(*args)`, for work that would change this process for later tests."""
    with ProcessPoolExecutor(1, _context("forkserver")) as apart:
        return apart.submit(fn, *args).result()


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
        pytest.fail(failures[0] if failures else f"ranks {hung} did not finish", pytrace=False)
    return [results[rank] for rank in range(len(pipes))]


def _context(method):
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(_PRELOADED)
    return context


def _start(hardware, rank):
    # Importing may start CUDA, which does not survive a fork.
    context = _context("spawn" if hardware == "gpu" else "forkserver")
    backend = real_gpus.backend() if hardware == "gpu" else "nccl"
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, hardware, rank, backend))
    process.start()
    theirs.close()
    return process, ours


def stop():
    _stop(list(_workers))


def _stop(places):
    for place in places:
        process, _ = _workers.pop(place)
        process.kill()
        process.join()


def _serve(pipe, hardware, rank, backend):
    gc.freeze()  # Collections then skip the million objects that the imports made.
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # So full ones can be as frequent as usual.
    faulthandler.register(signal.SIGUSR1)
    groups.BACKENDS["cuda"] = backend
    if backend == "gloo":  # On GPU tensors it takes one message at a time.
        c10d.LATENCY_BYTES, c10d._FEW_HOPS = math.inf, 0
    if hardware == "sim":
        simulator.install(9)
    if hardware == "gpu":
        os.environ.update(real_gpus.environment(rank))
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
    """A gloo group polls until it is collected, and a cache may keep its mesh for good."""
    for net in list(by_world.values()):
        groups.destroy(net)
        net.rounds.stop()
        net.waits.stop()
    by_world.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    make_mesh._newest.clear()
    make_mesh._made.clear()
    gc.collect()
    gc.freeze()


def _carries_as_on_gpus(comm, operands):
    return comm.kind == "all_reduce" or (comm.mesh.size > 1 and comm.kind in c10d._KINDS)


def _perform(rank, module, name, args, kwargs, world, folder):
    global DEVICE
    fn = getattr(importlib.import_module(module), name)
    _drop_last_run()
    on_cpu, shares_memory = world.hardware == "cpu", world.kind not in ("sockets", "c10d")
    os.environ.update(LOCAL_RANK=str(rank), FSHARD_SHARED_MEMORY=str(int(shares_memory)))
    backend = "gloo" if on_cpu else f"cpu:gloo,cuda:{groups.BACKENDS['cuda']}"
    store = dist.FileStore(os.path.join(folder, "store"), world.size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world.size)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    mesh = fshard.make_mesh(world.axes, device="cpu" if on_cpu else "cuda", timeout=PATIENCE)
    DEVICE = mesh.device
    carries = _carries_as_on_gpus if world.kind == "c10d" else c10d.carries
    with mock.patch.object(c10d, "carries", carries):
        return getattr(fn, "body", fn)(mesh, *args, **kwargs)
