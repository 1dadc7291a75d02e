"""Runs a test's body on real ranks, in processes that are started once for the whole suite.

    @on(1, 3, "2x2")
    def test_something(mesh, tmp_path): ...

Each world is a number of ranks or "RxS", a replicate-by-shard mesh. The other arguments are
ordinary fixtures and parameters, and are pickled. Every run has a process group of its own.
Three ranks talk over sockets, as on several hosts, and the other worlds through shared memory.
"""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import fshard

WORLDS = (1, 2, 3, 4, "2x2")
PATIENCE = 400
_workers = []


def on(*worlds, device="cpu"):
    def decorate(body):
        @functools.wraps(body)
        def test(world, **kwargs):
            run(world, test, device=device, **kwargs)

        _, *others = inspect.signature(body).parameters.values()
        world = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([world, *others])
        test.body = body
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate


def run(world, fn, *args, device="cpu", **kwargs):
    """`fn(mesh, *args, **kwargs)` on each rank of `world`; the results by rank."""
    sizes = [int(size) for size in str(world).split("x")]
    axes = dict(zip(("replicate", "shard")[-len(sizes) :], sizes, strict=True))
    count = sizes[0] * sizes[1] if len(sizes) == 2 else sizes[0]
    while len(_workers) < count:
        _workers.append(_start())
    with tempfile.TemporaryDirectory() as folder:
        job = (fn.__module__, fn.__name__, args, kwargs, axes, device, count, folder)
        for rank, (_, pipe) in enumerate(_workers[:count]):
            pipe.send_bytes(pickle.dumps((rank, *job)))
        return _collect([pipe for _, pipe in _workers[:count]])


def _collect(pipes):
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
            deadline = min(deadline, time.monotonic() + 1)
    if failures or waiting:
        stop()
        hung = [pipes.index(pipe) for pipe in waiting]
        pytest.fail(failures[0] if failures else f"ranks {hung} did not finish", pytrace=False)
    return [results[rank] for rank in range(len(pipes))]


def _start():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fshard", "torch._dynamo", "transformers.modeling_utils"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def stop():
    while _workers:
        process, _ = _workers.pop()
        process.kill()
        process.join()


def _serve(pipe):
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


def _perform(rank, module, name, args, kwargs, axes, device, count, folder):
    fn = getattr(importlib.import_module(module), name)
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ.update(LOCAL_RANK=str(rank), FSHARD_SHARED_MEMORY=str(int(count != 3)))
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    store = dist.FileStore(os.path.join(folder, "store"), count)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    mesh = fshard.make_mesh(axes, device=device, timeout=PATIENCE)
    return getattr(fn, "body", fn)(mesh, *args, **kwargs)
