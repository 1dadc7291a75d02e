"""What `jit` does with Triton's kernels, and with operators that only the CUDA build has."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

import fshard
from fshard.cli.train import ranks
from fshard.cli.train.trainer import JitOrLazy
from fshard.plan.attention import operators

from support import allocator
from support.attention_calls import AttentionCalls, squares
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
def test_fshard_train_then_launches_it_with_lazy_weights(mesh, launch, monkeypatch):
    monkeypatch.setattr(ranks, "gather", lambda _, value: [value])  # The null device has no peers.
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


def causal(i, j):
    return j <= i


MASKS = {
    "packed": (lambda i, j: causal(i, j) & (i // 300 == j // 300), "flash_fwd"),
    "window": (lambda i, j: causal(i, j) & (i - j < 200), "flash_fwd"),
    "window both ways": (lambda i, j: (i - j).abs() < 200, "flash_fwd"),
    "padded on the right": (lambda i, j: causal(i, j) & (j < 900), "flash_fwd"),
    "padded on the left": (lambda i, j: causal(i, j) & (j >= 77), "flash_fwd"),
    "causal chunks": (lambda i, j: causal(i // 99, j // 99), "fmha_cutlassF"),
    "short documents": (lambda i, j: causal(i, j) & (i // 9 == j // 9), "fmha_cutlassF"),
}
"""Constants, which a plan examines on the host. Each has the kernel that it gets in 16 bits."""


def masked_step(make, dtype, length=1001):
    def loss(qkv):
        j = torch.arange(length, device="cuda")
        mask = make(j[:, None], j)
        return F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True).sum()

    qkv = [torch.empty(2, length, n, 64, dtype=dtype, device="cuda") for n in (8, 2, 2)]
    return fshard.jit(fshard.grad(loss)), [x.transpose(1, 2) for x in qkv]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", MASKS)
def test_masked_attention_passes_the_checks_of_its_kernels_and_fits_its_workspace(
    mesh, name, dtype
):
    make, kernel = MASKS[name]
    step, qkv = masked_step(make, dtype)
    step(qkv)
    with logged() as log:
        grads, peak = allocator.peak(step, qkv)
    assert [x.shape for x in grads] == [x.shape for x in qkv] and not log.names("wait")
    kernel = {torch.bfloat16: kernel, torch.float32: "fmha_cutlassF", torch.float64: "softmax"}[
        dtype
    ]
    assert any(kernel in launch.replace("SoftMax", "softmax") for launch in log.names("launch"))
    plan = step.plan(qkv)
    workspace = max(
        op.target.workspace(op) for op in plan._program.ops if hasattr(op.target, "share")
    )
    assert not squares(plan, 1001) and peak <= plan.peak_bytes + workspace


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [20, 64, 256])
def test_a_mask_that_turns_out_causal_gets_torchs_kernel_after_one_wait(mesh, dtype, size):
    def loss(qkv, documents):
        mask = (documents[:, None] == documents).tril()
        return F.scaled_dot_product_attention(*qkv, mask).sum()

    def kernels(f, *args):
        f(*args)
        with AttentionCalls() as seen, logged() as log:
            f(*args)
        return seen.calls, len(log.names("wait"))

    qkv = [torch.empty(2, 4, 256, size, dtype=dtype, device="cuda") for _ in range(3)]
    documents, real = (
        torch.zeros(256, dtype=torch.int32, device="cuda"),
        operators._with_vectors_on_host,
    )

    def on_host(leaves):
        """The device gives only zeros, which is right for the documents but not for positions."""
        filled = {torch.long: torch.arange(256), torch.bool: torch.tensor(False)}
        return [filled.get(x.dtype, x).view(x.shape) for x in real(leaves)]

    with mock.patch.object(operators, "_with_vectors_on_host", on_host):
        ours, waits = kernels(fshard.jit(fshard.grad(loss)), qkv, documents)
    plain = fshard.grad(lambda qkv: F.scaled_dot_product_attention(*qkv, is_causal=True).sum())
    assert waits == 1
    # torch pads a head to a multiple of 8 for flash attention. A plan runs those in blocks.
    assert ours == ([] if (dtype, size) == (torch.bfloat16, 20) else kernels(plain, qkv)[0])
