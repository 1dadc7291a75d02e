"""What `jit` does with Triton's kernels, and with operators that only the CUDA build has."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

import fshard
from fshard.cli.train.trainer import JitOrLazy

from support.null_device.log import logged
from support.oracle import planned, refused


@triton.jit
def double(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < count), at < count)


tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (256, 512)], key=["count"])(double)


def raw(x):
    double[(4,)](x, y := torch.empty_like(x), x.numel(), 256)
    return y


def autotuned(x):
    tuned[(4,)](x, y := torch.empty_like(x), x.numel())
    return y


def caught(x):
    with contextlib.suppress(Exception):
        return raw(x)
    return x


class Launching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx, g):
        return ctx.backward(g.contiguous()), None, None


def gradient(*launches):
    loss = fshard.fsdp(lambda w: Launching.apply(w + 1, *launches).sum(), lazy=True)
    return fshard.jit(fshard.grad(loss))


@pytest.mark.parametrize("launch", [raw, autotuned, caught])
def test_a_raw_launch_is_refused_before_it_reaches_the_device(mesh, launch):
    w = fshard.shard(torch.ones(1024, device="cuda"), mesh)
    for launches in ((launch, torch.clone), (torch.clone, launch)):
        line = r"test_kernels\.py:\d+: `\w+\[\(4,\)\]"
        with logged() as log, refused(line, "takes the address", "triton_op", "lazy=True"):
            gradient(*launches).plan(w)
        assert not log.names("launch")


@pytest.mark.parametrize("launch", [raw, caught])
def test_fshard_train_then_launches_it_with_lazy_weights(mesh, launch):
    said, step = [], gradient(launch, launch)
    call, w = JitOrLazy(mesh, said.append, budget=False), torch.ones(1024, device="cuda")
    for _ in range(2):
        with logged() as log:
            call(step, fshard.shard(w, mesh))
        assert log.names("launch").count("double") == 2
    assert len(said) == 1 and "takes the address" in said[0]


def test_a_triton_op_is_launched_by_every_call(mesh):
    @torch.library.triton_op("tests::double", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        torch.library.wrap_triton(double)[(4,)](x, y := torch.empty_like(x), x.numel(), 256)
        return y

    doubled.register_autograd(lambda ctx, g: doubled(g.contiguous()))
    step = fshard.jit(fshard.value_and_grad(lambda x: doubled(x + 1).sum()))
    for _ in range(2):
        with logged() as log:
            step(torch.ones(1024, device="cuda"))
        assert log.names("launch").count("double") == 2


def test_a_wrapped_launch_outside_an_operator_is_refused(mesh):
    def wrapped(x):
        torch.library.wrap_triton(double)[(4,)](x, y := torch.empty_like(x), x.numel(), 256)
        return y

    with refused(r"test_kernels\.py:\d+", "triton_op", "lazy=True"):
        fshard.jit(wrapped)(torch.ones(1024, device="cuda"))


DEEP = {"num_layers": 2, "bidirectional": True, "dropout": 0.1, "batch_first": True}


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, DEEP])
def test_a_recurrent_layer_is_recorded_and_runs(mesh, layer, options):
    apply, params, _, buffers = fshard.from_module(layer(16, 16, **options))
    step = fshard.jit(fshard.grad(fshard.fsdp(lambda p, x: apply(p, buffers, x)[0][0].sum())))
    args = fshard.shard(params, mesh), torch.ones(3, 3, 16, device="cuda")
    step(*args)
    with logged() as log:
        grads = step(*args)
    assert {k: x.shape for k, x in grads.items()} == {k: x.shape for k, x in params.items()}
    cell = {nn.LSTM: "lstm_cell_backward", nn.GRU: "gru_cell_backward", nn.RNN: "tanh_backward"}
    steps = sum(cell[layer] in name for name in log.names("launch"))
    assert steps == 3 * (4 if options else 1) and torch.backends.cudnn.enabled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_plan_on_meta_has_the_attention_kernel_that_the_device_picks(mesh, dtype):
    def loss(qkv, masked, dropout):
        bias = qkv[0].new_zeros(32, 32) if masked else None
        return F.scaled_dot_product_attention(
            *qkv, bias, dropout, not masked, enable_gqa=qkv[1].shape[1] < 4
        ).sum()

    def kernels(qkv, *options):
        steps = fshard.jit(fshard.grad(fshard.fsdp(loss))).plan(qkv, *options)._program.ops
        return [op.aten for op in steps if op.aten and "attention" in op.aten.__name__]

    seen = set()
    for masked, heads, dropout, size in itertools.product((0, 1), (2, 4), (0, 0.1), (20, 64, 512)):
        qkv = [torch.empty(8, n, 32, size, dtype=dtype) for n in (4, heads, heads)]
        found = kernels(fshard.shard(qkv, mesh), masked, dropout)
        assert kernels(planned(qkv, 8, "meta"), masked, dropout) == found, (
            masked,
            heads,
            dropout,
            size,
        )
        seen.update(found)
    assert len(seen) == (6 if dtype == torch.bfloat16 else 2)
