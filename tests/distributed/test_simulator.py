"""The simulated GPU has teeth: with one of the engine's safeguards removed, a step goes wrong."""

import contextlib
import threading
from unittest import mock

import optree
import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

import fshard
from fshard.distributed import groups
from fshard.distributed.transport import base
from fshard.plan.passes import pipeline

from support import flash_cases
from support.oracle import autograd, batches, close, mlp, mlp_loss, over
from support.pool import on


def without_stream_waits():
    from support.simulator import streams

    return mock.patch.object(streams.default, "wait_event", lambda event: None)


def without_host_waits():
    others = [step for step in pipeline.PASSES if step.name != "defer_host_work"]
    return mock.patch.object(pipeline, "PASSES", others)


def unawaited(mesh, works, buffers):
    """Lets the messages pass, so that the other rank goes on, but shows no result."""
    for _, work in works:
        for one in getattr(work, "works", [work]):
            one.work.wait()


REMOVALS = {
    "nothing": contextlib.nullcontext,
    "the wait for a collective": lambda: mock.patch.object(base, "await_works", unawaited),
    "the wait for a side stream": without_stream_waits,
    "the host's wait": without_host_waits,
}


@pytest.mark.parametrize("removed", REMOVALS)
@on("sim 2")
def test_a_step_is_right_only_with_all_its_waits(mesh, removed):
    params, xs, sgd = mlp(), batches(mesh), fshard.optim.sgd(1.0)
    expected = optree.tree_map(torch.sub, params, autograd(over(mlp_loss, xs), params)[1])

    def step(p, moments, x):
        return sgd.step(p, fshard.grad(fshard.offload(fshard.fsdp(mlp_loss)))(p, x), moments)

    p = fshard.to_host(fshard.shard(params, mesh))
    with REMOVALS[removed]():
        p, _ = fshard.jit(step, donate=(0, 1))(p, sgd.init(p), xs[mesh.rank])
    caught = pytest.raises((AssertionError, RuntimeError), match=r"nan|RACE")
    with contextlib.nullcontext() if removed == "nothing" else caught:
        close(p, expected)


@on("sim 2")
def test_a_recording_keeps_backward_off_the_devices_thread(mesh):
    def loss(p, x):
        value = mlp_loss(p, x)
        value.register_hook(lambda _: threads.append(threading.get_ident()))
        return value

    def gradient(p, x):
        with torch.autograd.set_multithreading_enabled(True):
            return torch.func.grad(fshard.fsdp(loss))(p, x)

    p, x, threads = fshard.shard(mlp(), mesh), batches(mesh)[mesh.rank], []
    with torch.autograd.set_multithreading_enabled(True):
        loss(fshard.gather(p), x.clone().requires_grad_()).backward()
    assert threads.pop() != threading.get_ident()
    step = fshard.jit(gradient)
    assert [c.kind for c in step.plan(p, x).collectives][-1] == "reduce_scatter"
    close(step(p, x), fshard.gather(gradient(p, x)))


@on("sim 2")
def test_it_refuses_what_a_gpu_and_nccl_refuse(mesh):
    from support.simulator import streams

    x, group = torch.ones(2, device=mesh.device), groups.process_group(mesh)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="not supported"):
        dist.all_reduce(x.to(torch.uint16), group=group)
    with pytest.raises(AssertionError, match="first call"):
        dist.isend(x, 1 - mesh.rank, group=dist.new_group(backend="nccl"))
    pinned = torch.ones(2).pin_memory()
    x.copy_(pinned, non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="RACE"):
        streams.synchronize()


@on("sim 1")
def test_its_flash_attention_takes_what_a_gpus_does(mesh):
    assert flash_cases.wrong_cases() == []
    q = torch.ones(flash_cases.USUAL, dtype=torch.bfloat16, device=mesh.device)
    for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            assert torch._fused_sdp_choice(q, q, q) == backend.value
