import itertools

import pytest
import torch

import fshard
from fshard.plan.ir.graph import Program
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments

from support import pool
from support.oracle import (
    MODES,
    autograd,
    batches,
    close,
    dot,
    layer,
    mlp,
    mlp_loss,
    over,
    randn,
    refused,
)
from support.pool import WORLDS, on_both, slow_except

REDUCE = ("each", "once")


def token_loss(params, batch):
    x = batch["x"]
    for p in params["layers"]:
        x = layer(p, x)
    return ((params["gain"] * x).square().sum(-1) * batch["mask"]).sum() / batch["mask"].sum()


def tokens(batch):
    return batch["mask"].sum()


def batch_of(counts, seed):
    return {
        "x": randn(len(counts), 9, 5, seed=seed),
        "mask": (torch.arange(9) < torch.tensor(counts)[:, None]).to(pool.DEVICE),
    }


@pytest.mark.parametrize("reduce", REDUCE)
@on_both(*WORLDS)
def test_the_result_is_the_mean_over_all_tokens(mesh, reduce):
    params = mlp()
    p, loss = fshard.shard(params, mesh), fshard.fsdp(token_loss)
    for mode in MODES:
        gradient = mode(fshard.accumulate(loss, 4, weight=tokens, reduce=reduce))
        for others in ([2, 0, 3, 9], [0, 0, 0, 0]):
            all_batches = [batch_of(others if r else [1, 9, 4, 6], r) for r in range(mesh.size)]
            whole = {key: torch.cat([b[key] for b in all_batches]) for key in ("x", "mask")}
            expected = autograd(lambda p, whole=whole: token_loss(p, whole), params)
            close(gradient(p, all_batches[mesh.rank]), expected)
        zeros = fshard.tree.map(torch.zeros_like, expected)
        close(gradient(p, batch_of([0, 0, 0, 0], 0)), zeros, 0)


@pytest.mark.parametrize("reduce", slow_except(REDUCE, "once"))
@on_both(2)
def test_uneven_splits_aux_and_later_arguments(mesh, reduce):
    params, xs = mlp() | {"unused": randn(3, seed=0)}, [randn(7 - r, 5, seed=r) for r in (0, 1)]

    def loss(p, x, scale, *, shift):
        return mlp_loss(p, x * scale + shift), {"rows": x, "count": x.shape[0]}

    expected = autograd(over(lambda p, x: loss(p, x, 2, shift=1)[0], xs), params)
    gradient = fshard.accumulate(fshard.fsdp(loss), 3, has_aux=True, reduce=reduce)
    dynamic = fshard.jit(gradient, dynamic=lambda path, x: [0] if x.ndim else [])
    for f in (gradient, fshard.jit(gradient), dynamic):
        (value, aux), grads = f(fshard.shard(params, mesh), xs[mesh.rank], torch.tensor(2), shift=1)
        close((value, grads), expected)
        assert type(aux) is tuple and [a["count"] for a in aux] == [3 - mesh.rank, 2, 2]
        close(torch.cat([a["rows"] for a in aux]), xs[mesh.rank], 0)


@pytest.mark.slow
@on_both(2)
def test_narrow_gradients_are_summed_in_the_stored_dtype(mesh):
    p, x = fshard.shard(torch.ones(2), mesh), torch.tensor([512.0] + [1.0] * 16).bfloat16()
    x = x.to(mesh.device)

    def loss(w, x):
        return (w * x).sum()

    orders = fshard.fsdp(fshard.cast(loss, x.dtype)), fshard.cast(fshard.fsdp(loss), x.dtype)
    for mode, f, reduce in itertools.product(MODES, orders, REDUCE):
        for weight in (None, len):
            _, grads = mode(fshard.accumulate(f, 17, reduce=reduce, weight=weight))(p, x)
            close(grads, torch.full((2,), 528 / 17), 1e-7)


@pytest.mark.slow
@on_both(2, "2x2")
def test_reducing_once_is_right_for_what_does_not_come_through_a_gather(mesh):
    params, xs = mlp(), batches(mesh)

    def loss(p, x):
        halved = fshard.tree.map(lambda w: w / 2, p)
        block = fshard.remat(fshard.fsdp(mlp_loss))
        return block(p, x) + block(halved, x) + fshard.tree.vdot(p, p)

    def reference(p, x):
        return mlp_loss(p, x) + mlp_loss(fshard.tree.map(lambda w: w / 2, p), x) + dot(p, p)

    for mode in MODES:
        ours = mode(fshard.accumulate(loss, 2, reduce="once"))(
            fshard.shard(params, mesh), xs[mesh.rank]
        )
        close(ours, autograd(over(reference, xs), params))


@on_both(2)
def test_ranks_may_branch_differently_in_each_microbatch(mesh):
    params, xs = mlp(), batches(mesh)

    def loss(p, x):
        return layer(p["layers"][int(x[0, 0] > 0)], x).sum() if x[0, 1] > -0.5 else x.sum()

    expected = autograd(over(loss, torch.cat(xs).split(1)), params)
    for reduce in REDUCE:
        gradient = fshard.accumulate(fshard.fsdp(loss), 4, reduce=reduce)
        close(gradient(fshard.shard(params, mesh), xs[mesh.rank]), expected)


@pytest.mark.slow
@on_both(2)
def test_accumulated_gradients_can_be_differentiated(mesh):
    params, direction, xs = mlp(), mlp(seed=4), batches(mesh)
    p, v = fshard.shard((params, direction), mesh)
    expected = torch.func.jvp(torch.func.grad(over(mlp_loss, xs)), (params,), (direction,))[1]
    for mode, reduce in zip(MODES, REDUCE[::-1], strict=True):
        gradient = fshard.accumulate(fshard.fsdp(mlp_loss), 2, weight=len, reduce=reduce)

        def grads(p, gradient=gradient):
            return gradient(p, xs[mesh.rank])[1]

        close(mode(lambda p, v: torch.func.jvp(grads, (p,), (v,))[1])(p, v), expected)
        for outer in (torch.func.grad, fshard.grad):
            close(mode(outer(lambda p, v: fshard.tree.vdot(grads(p), v)))(p, v), expected)


def test_microbatches_share_one_subgraph_and_draw_afresh_each_time():
    def loss(w, x):
        mask = torch.dropout(x, 0.5, True)
        return (w * mask).sum(), mask

    gradient, results = fshard.accumulate(loss, 32, has_aux=True), []
    for f in (gradient, fshard.jit(gradient)):
        torch.manual_seed(0)
        results.append(f(torch.ones(64), torch.ones(32, 64)))
    close(*results, 0)
    recording = record(gradient, Arguments((torch.ones(64), torch.ones(32, 64)), {}), {})
    assert len({op.target for op in recording.program.ops if isinstance(op.target, Program)}) == 1
    assert len({str(mask) for mask in results[1][0][1]}) == 32


@on_both(2)
def test_bad_batches_and_weights_are_refused_on_every_rank(mesh):
    params, x = mlp(), batches(mesh)[0]
    p, loss = fshard.shard(params, mesh), fshard.fsdp(mlp_loss)
    for mode in MODES:
        with refused("4 rows", "5 microbatches"):
            mode(fshard.accumulate(loss, 5))(p, x)
        with refused('4 rows in leaf "a"', '3 in leaf "b"'):
            mode(fshard.accumulate(loss, 2))(p, {"a": x, "b": x[:3]})
        signed = fshard.accumulate(loss, 2, weight=lambda x: x.sum().abs() * (1 - 2 * mesh.rank))
        with refused("negative"):
            mode(signed, donate=0)(p, x)
        close(p, params, 0)
    with refused("microbatches is 0"):
        fshard.accumulate(loss, 0)
    with refused('"each" or "once"'):
        fshard.accumulate(loss, 2, reduce="never")
