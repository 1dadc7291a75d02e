"""Stacked weights, skippable updates and autograd's own waste: less memory, and the same values."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import fshard

from support.oracle import autograd, batches, close, over, paths, randn
from support.pool import on, on_both, slow

LAYERS = 4


def by_columns(path, x):
    return {"shard": -1}


def stacked(width=5, layers=LAYERS):
    return {
        "w": randn(layers, width, width, seed=0) / width**0.5,
        "b": randn(layers, width, seed=1),
    }


def indexed(p, x, order=range(LAYERS)):
    for i in order:
        x = F.linear(x.to(p["w"][i].dtype), p["w"][i], p["b"][i]).tanh()
    return x.square().mean()


def iterated(p, x):
    for w, b in zip(p["w"], p["b"], strict=True):
        x = (x @ w.T + b).tanh()
    return x.square().mean()


def irregular(p, x):
    """It uses one layer twice, and another never."""
    return indexed(p, x, (0, -1, 1, 0))


def partly_whole(p, x):
    return indexed(p, x) + p["w"].square().mean()


def recomputed(p, x):
    for i in range(LAYERS):
        x = fshard.remat(lambda p, x: F.linear(x, p["w"][i], p["b"][i]).tanh())(p, x)
    return x.square().mean()


@on_both("sockets 3", slow("2x2"))
def test_stacked_weights_go_layer_by_layer(mesh):
    xs, params = batches(mesh), fshard.shard(stacked(), mesh, rule=by_columns)
    for loss in (indexed, iterated, irregular, partly_whole, recomputed):
        step = fshard.jit(fshard.value_and_grad(fshard.fsdp(loss)))
        oracle = indexed if loss is recomputed else loss
        close(step(params, xs[mesh.rank]), autograd(over(oracle, xs), stacked()))
        plan = step.plan(params, xs[mesh.rank])
        for kind in ("all_gather", "reduce_scatter"):
            assert ("w[3]" in paths(plan, kind)) == (loss is not partly_whole), (loss, kind)


@pytest.mark.slow
@on_both(2)
def test_stacked_weights_under_other_transforms(mesh):
    xs, params = batches(mesh), fshard.shard(stacked(), mesh, rule=by_columns)
    loss, expected = fshard.fsdp(indexed), autograd(over(indexed, xs), stacked())
    for f, given, tolerance in (
        (fshard.value_and_grad(fshard.offload(loss)), fshard.to_host(params), 1e-10),
        (fshard.accumulate(loss, 2, weight=len), params, 1e-10),
        (fshard.accumulate(loss, 2, reduce="once"), params, 1e-10),
        (fshard.value_and_grad(fshard.cast(loss, torch.float32)), params, 1e-5),
        (fshard.value_and_grad(fshard.fsdp(fshard.cast(indexed, torch.float32))), params, 1e-5),
    ):
        close(fshard.jit(f)(given, xs[mesh.rank])[1], expected[1], tolerance)
        assert "w" not in paths(fshard.jit(f).plan(given, xs[mesh.rank]), "all_gather")


def training(loss, params, optimizer, rule=None):
    def step(params, state, x):
        return optimizer.step(params, fshard.grad(fshard.fsdp(loss))(params, x), state)

    params = fshard.shard(params, fshard.abstract_mesh({"shard": 8}), rule=rule)
    step = fshard.jit(step, donate=(0, 1), schedule=fshard.Schedule(bucket_bytes=0))
    return step.plan(params, optimizer.init(params), torch.ones(2, 256, dtype=torch.float64))


def test_a_stack_peaks_near_a_list_and_warns_if_it_cannot():
    stack, adamw = stacked(256, 32), fshard.optim.adamw()
    listed = training(iterated, {name: list(x) for name, x in stack.items()}, adamw)
    with warnings.catch_warnings(action="error"):
        assert training(iterated, stack, adamw, by_columns).peak_bytes < 1.3 * listed.peak_bytes
    with pytest.warns(fshard.FshardWarning, match='"w".*Shard a later dim'):
        training(iterated, stack, adamw, lambda *_: {"shard": 0})


def test_loss_scaling_keeps_donation():
    params, adamw = {name: list(x) for name, x in stacked(256, 32).items()}, fshard.optim.adamw()

    def update(optimizer):
        shards = fshard.shard(params, fshard.abstract_mesh({"shard": 8}))
        grads = fshard.tree.map(torch.clone, shards)

        def step(params, state, grads):
            return optimizer.step(params, grads, state)

        return fshard.jit(step, donate=(0, 1)).plan(shards, optimizer.init(shards), grads)

    assert update(fshard.optim.loss_scaled(adamw)).peak_bytes < 1.1 * update(adamw).peak_bytes


def rotated(p, x):
    y = p["table"][:3] * 1
    return (torch.cat([-y[:, 3:], y[:, :3]], -1) * p["table"][3:6]).square().sum()


def overlapping(p, x):
    return (p["table"][:, :4] * p["table"][:, 2:]).sum()


def tied(p, x):
    return (F.embedding(x, p["table"], padding_idx=2).sin() @ p["table"].T).square().sum()


def by_frequency(p, x):
    return (F.embedding(x, p["table"], scale_grad_by_freq=True) @ p["table"].T).square().sum()


@on_both(1)
def test_trimmed_programs_give_the_same(mesh):
    params, x = {"table": randn(7, 6, seed=0)}, torch.tensor([[1, 2, 1], [5, 2, 0]]).to(mesh.device)
    gone = {rotated: "slice_backward", tied: "embedding_dense_backward"}
    for loss in (rotated, overlapping, tied, by_frequency):
        step = fshard.jit(fshard.value_and_grad(loss))
        close(step(params, x), autograd(lambda p: loss(p, x), params))
        names = [str(op.target) for op in step.plan(params, x)._program.ops]
        assert sum(gone.get(loss, "nothing") in name for name in names) <= 2 * (loss is rotated)


@on(1)
def test_rows_are_not_added_to_a_tensor_that_is_still_needed(mesh):
    def f(table, x):
        total, rows = table.sin(), table[x]
        copy = total * 1
        sparse = torch.ops.aten.embedding_dense_backward(rows, x, 7, -1, False)
        return (total + sparse) * copy, (table * 1 + sparse).cos()

    args = randn(7, 6, seed=0), torch.tensor([1, 1, 4])
    expected = f(*args)
    close(fshard.jit(f)(*args), expected)
    close(args[0], randn(7, 6, seed=0))


@on(1)
def test_a_copy_stays_where_it_could_be_told_from_its_source(mesh):
    def f(x):
        y, z = x.sin(), x * 1
        copy = y**1
        y.zero_()
        return copy + 1, z

    x = randn(3, seed=0)
    changed, copy = fshard.jit(f)(x)
    close(changed, x.sin() + 1)
    assert copy.data_ptr() != x.data_ptr()


def test_a_loss_that_is_not_returned_still_raises_for_a_bad_index():
    gradient = fshard.grad(lambda table, x: F.embedding(x, table).sum())
    for schedule in (fshard.Schedule(), fshard.Schedule(memory=2**20)):
        with pytest.raises(IndexError):
            fshard.jit(gradient, schedule=schedule)(torch.ones(3, 2), torch.tensor([0, 3]))
