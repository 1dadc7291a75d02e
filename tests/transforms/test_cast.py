import itertools

import optree
import pytest
import torch

import fshard
from fshard import optim

from support.oracle import (
    MODES,
    autograd,
    batches,
    close,
    mlp,
    mlp_loss,
    over,
    planned,
    randn,
    refused,
)
from support.pool import on_both, slow

F32, BF16 = torch.float32, torch.bfloat16


def on_the_wire(f, params, x):
    plan = fshard.jit(fshard.grad(f)).plan(planned(params), x)
    kinds = ("all_gather", "reduce_scatter")
    return [[c for c in plan.collectives if c.kind == kind] for kind in kinds]


def test_the_order_of_cast_and_fsdp_decides_the_dtype_of_the_reduction():
    params, x = mlp(dtype=F32), torch.ones(2, 5)

    def autocast(p, x):
        with torch.autocast("cpu", BF16):
            return mlp_loss(p, x)

    wide, _ = on_the_wire(fshard.fsdp(mlp_loss), params, x)
    for f, reduced in [
        (fshard.fsdp(fshard.cast(mlp_loss, BF16)), F32),
        (fshard.cast(fshard.fsdp(mlp_loss), BF16), BF16),
        (fshard.fsdp(autocast), F32),
    ]:
        gathers, reductions = on_the_wire(f, params, x)
        assert ({c.dtype for c in gathers}, {c.dtype for c in reductions}) == ({BF16}, {reduced})
        assert 2 * sum(c.nbytes for c in gathers) == sum(c.nbytes for c in wide)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@on_both(slow(1), "sockets 3", slow("2x2"))
def test_narrow_gradients_are_those_of_one_process(mesh, dtype):
    params, xs = mlp(dtype=F32), batches(mesh, dtype=F32)

    def autocast(p, x):
        with torch.autocast("cpu", dtype):
            return mlp_loss(p, x)

    def by_hand(p, x):
        return mlp_loss(optree.tree_map(lambda w: w.to(dtype), p), x)

    for mode, (ours, reference) in itertools.product(
        MODES, [(fshard.cast(mlp_loss, dtype), by_hand), (autocast, autocast)]
    ):
        grads = [autograd(lambda p, x=x, f=reference: f(p, x), params)[1] for x in xs]
        expected = optree.tree_map(lambda *gs: sum(gs) / len(gs), *grads)
        gradient = mode(fshard.grad(fshard.fsdp(ours)))
        close(gradient(fshard.shard(params, mesh), xs[mesh.rank]), expected, 1e-6)


@on_both(2)
def test_integers_and_kept_leaves_are_not_cast(mesh):
    block = {
        "codes": torch.arange(250, 256, dtype=torch.uint8),
        "half": randn(6, seed=0, dtype=BF16),
        "full": randn(6, seed=1, dtype=F32),
        "norm": {"scale": randn(6, seed=2, dtype=F32)},
    }
    expected = block | {"half": block["half"].half(), "full": block["full"].half()}

    def narrow(f):
        return fshard.cast(f, torch.float16, keep=lambda path: path == "norm.scale")

    for mode in MODES:
        for f in (fshard.fsdp(narrow(lambda p: p)), narrow(fshard.fsdp(lambda p: p))):
            close(mode(f)(fshard.shard(block, mesh)), expected, 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, "bfloat16"])
def test_a_dtype_that_is_not_floating_is_refused(dtype):
    with refused("floating dtype", "torch.bfloat16"):
        fshard.cast(mlp_loss, dtype)


@on_both(slow(2), "2x2")
def test_loss_scaling_follows_grad_scaler_and_all_ranks_skip_alike(mesh):
    params, xs = mlp(dtype=F32), batches(mesh, dtype=F32)
    settings = {"init_scale": 2.0**8, "growth_interval": 2}
    overflows = [False, True, False, False, False, True, False]

    leaves = optree.tree_map(lambda w: w.clone().requires_grad_(), params)
    theirs = torch.optim.AdamW(optree.tree_leaves(leaves), 0.01)
    scaler, scales = torch.amp.GradScaler("cpu", **settings), []
    for overflow in overflows:
        theirs.zero_grad()
        scaler.scale(over(mlp_loss, xs)(leaves) * (torch.inf if overflow else 1)).backward()
        scaler.step(theirs)
        scaler.update()
        scales.append(scaler.get_scale())

    ours = optim.loss_scaled(optim.adamw(0.01), **settings)

    def step(p, moments, x, poison):
        grads = fshard.grad(fshard.fsdp(lambda p: mlp_loss(p, x) * moments["scale"]))(p)
        first = grads["layers"][0]
        first["w"] = fshard.tree.map(lambda g: g + poison, first["w"])
        return ours.step(p, grads, moments)

    for mode in MODES:
        p, run = fshard.shard(params, mesh), mode(step, donate=(0, 1))
        moments = ours.init(p)
        for overflow, scale in zip(overflows, scales, strict=True):
            poison = torch.tensor(torch.inf if overflow and mesh["shard"].rank else 0)
            p, moments = run(p, moments, xs[mesh.rank], poison.float())
            assert moments["scale"] == scale
        assert (moments["skipped"], moments["inner"]["step"]) == (2, 5)
        close(p, optree.tree_map(torch.detach, leaves), 1e-5)
