"""Norms and optimizers give the bits that they give in one process, however leaves are sharded."""

import math

import optree
import pytest
import torch

import fshard
from fshard import optim, tree

from support import pool
from support.oracle import MODES, close, randn
from support.pool import long, on, on_both, slow

F32, BF16 = torch.float32, torch.bfloat16
SHAPES = [(), (2,), (131,), (0, 4), (7, 13), (11, 64), (5, 384), (3, 2, 6), (1031, 5)]
ORDERS = (2, 1, 1.5, 7, math.inf)


def drawn(seed, dtype, shapes=SHAPES):
    """Magnitudes vary, as a gradient's do, so that the order of a sum shows."""
    sizes = {f"{shape}": randn(*shape, seed=seed + i) for i, shape in enumerate(shapes)}
    return {
        name: (x * (2 * x.flip(list(range(x.ndim)))).exp()).to(dtype) for name, x in sizes.items()
    }


def norms(leaves):
    return [optim.clip_by_global_norm(leaves, 1.0, norm_type=order)[1] for order in ORDERS]


@on_both(3, long("2x2"), long(7))
@pytest.mark.parametrize("dtype", [F32, slow(torch.float64), long(BF16), long(torch.complex64)])
def test_a_norm_has_the_bits_of_one_process(mesh, dtype):
    for seed, mode in enumerate(MODES):
        full = drawn(10 * seed, dtype)
        sharded, expected = fshard.shard(full, mesh), norms(full)
        close(mode(norms)(sharded), expected, 0)
        flat = torch.cat([x.flatten().abs().double() for x in full.values()])
        exact = [torch.linalg.vector_norm(flat, order) for order in ORDERS]
        tolerance = 1e-13 if dtype == torch.float64 else 1e-6
        close([x.double() for x in expected], exact, tolerance)


def norms_by_rule(mesh):
    def last(path, x):
        return {"shard": -1} if x.ndim else {}

    def both(path, x):
        return {"replicate": 0, "shard": -1} if x.ndim else {}

    trees = (fshard.shard(drawn(s, F32), mesh, rule=r) for s in range(2) for r in (last, both))
    return [[x.item() for x in norms(leaves)] for leaves in trees]


@pytest.mark.slow
def test_a_norm_has_the_same_bits_at_any_size_under_other_rules():
    first, *others = (pool.run(world, norms_by_rule)[-1] for world in ("1x1", "2x2", "1x3"))
    assert others == [first] * 2


@on(2)
@pytest.mark.parametrize("value", [0, 1e-30, 1e30, math.inf, math.nan])
def test_the_norm_of_extremes(mesh, value):
    leaves = {"w": torch.zeros(3, 8), "b": torch.tensor([0.0, 0.0, -value])}
    found = tree.norm(fshard.shard(leaves, mesh))
    torch.testing.assert_close(
        found, torch.tensor(value, dtype=F32), rtol=0, atol=0, equal_nan=True
    )


def test_a_spike_does_not_hide_many_small_elements():
    x = torch.full((2**21 + 5,), 1e-4)
    x[0] = 1
    close(tree.norm(x).double(), x.double().norm(), 1e-7)


def with_muon(**options):
    groups = {"muon": optim.muon(0.02, **options), "rest": optim.adamw(0.02)}
    return optim.partition(groups, lambda _, x: "muon" if x.ndim == 2 and x.numel() else "rest")


OPTIMIZERS = {
    "adamw": lambda: optim.adamw(0.02, amsgrad=True),
    "narrow adamw": lambda: optim.adamw(optim.warmup_cosine(0.02, 1, 9), state_dtype=BF16),
    "sgd": lambda: optim.sgd(0.013, momentum=0.9, weight_decay=0.1, nesterov=True),
    "muon": with_muon,
    "narrow muon": lambda: with_muon(state_dtype=BF16),
    "loss scaling": lambda: optim.loss_scaled(optim.adamw(0.02), init_scale=3.0, max_norm=1.0),
    "torch's SGD": lambda: optim.from_torch(torch.optim.SGD, lr=0.013, weight_decay=0.1),
    "torch's fused Adam": lambda: optim.from_torch(torch.optim.Adam, lr=0.02, fused=True),
    "torch's NAdam": lambda: optim.from_torch(torch.optim.NAdam, lr=0.02, weight_decay=0.1),
}


def stepped(optimizer, step, place, dtype, shapes=SHAPES):
    params = place(drawn(0, dtype, shapes))
    moments = optimizer.init(params)
    for seed in (10, 20, 30):
        params, moments = step(params, place(drawn(seed, dtype, shapes)), moments)
    return params, moments


@on_both(3, long("2x2"), long(7))
@pytest.mark.parametrize("dtype", [F32, slow(BF16), long(torch.float64), long(torch.float16)])
def test_an_optimizer_has_the_bits_of_one_process(mesh, dtype):
    for name, make in OPTIMIZERS.items():
        optimizer = make()
        expected = stepped(optimizer, optimizer.step, lambda x: x, dtype)
        for mode in MODES if name in ("adamw", "sgd") else MODES[:1]:
            found = stepped(optimizer, mode(optimizer.step), lambda x: fshard.shard(x, mesh), dtype)
            pair = optree.tree_map(torch.Tensor.cpu, (fshard.gather(found), expected))
            torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True, msg=name)


@pytest.mark.slow
@on(1)
def test_an_optimizer_has_the_same_bits_with_any_number_of_threads(mesh):
    def results(threads):
        torch.set_num_threads(threads)
        optimizers = (make() for make in OPTIMIZERS.values())
        return [stepped(x, x.step, lambda x: x, BF16, [(97, 1031), (64, 1024)]) for x in optimizers]

    try:
        close(results(3), results(1), 0)
    finally:
        torch.set_num_threads(1)
