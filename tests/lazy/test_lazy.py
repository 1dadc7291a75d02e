"""`fsdp(f, lazy=True)` has the values of one process, under every transform."""

import copy
import itertools
import math

import optree
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fshard

from support.live import moves
from support.oracle import (
    autograd,
    batches,
    close,
    dot,
    layer,
    lazy,
    mlp,
    mlp_loss,
    over,
    randn,
    refused,
)
from support.pool import on, on_both, slow
from support.samples import noisy_block, random_rule, random_tree, stacked


def by_backward(f, p, *args):
    """The gradient, from the user's own `backward()`."""
    leaves = optree.tree_map(lambda x: x.detach().requires_grad_(), p)
    f(leaves, *args).backward()
    return optree.tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, leaves)


@on_both(slow(1), slow(2), "sockets 3", slow("2x2"), quick="2x2")
def test_no_schedule_or_rule_changes_a_result(mesh):
    params, xs = mlp(4), batches(mesh)
    expected, x = autograd(over(mlp_loss, xs), params), xs[mesh.rank]
    choices = [(0, 0, 0), (1, 240, 0), (2, 500, 300), (math.inf, 0, math.inf), (1, math.inf, 0)]
    for seed, (prefetch, size, keep) in enumerate(choices):
        p = fshard.shard(params, mesh, rule=random_rule(seed, mesh) if seed else None)
        f = lazy(mlp_loss, prefetch=prefetch, bucket_bytes=size, keep_bytes=keep)
        for _ in range(2):  # Without a recorded order, and with one.
            close(fshard.value_and_grad(f)(p, x), expected)
        close(by_backward(f, p, x), expected[1])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            close(fshard.fsdp(mlp_loss, lazy=True)(p, x), mlp_loss(params, x))


@on_both("sockets 3")
def test_every_shape_and_dtype_can_be_used_and_returned(mesh):
    tree = random_tree(0)
    p = fshard.shard(tree, mesh, rule=random_rule(1, mesh))
    for mode, f in itertools.product(
        (torch.enable_grad, torch.inference_mode), (lambda t: t, copy.deepcopy)
    ):
        with mode():
            found = lazy(f)(p)
        assert {type(x) for x in found.values()} == {torch.Tensor}
        close(found, tree, 0)


USES = {  # The simulated GPU has no sparse tensors.
    "views": lambda w, x: x @ w.t().reshape(25)[5:].view(4, 5).T.contiguous(),
    "pieces": lambda w, x: sum(x * row for row in w) + torch.cat(w.split(2)[::-1]).sum(0),
    "casts": lambda w, x: x @ w.float().t().double() + w.half().double()[0],
    "lookup": lambda w, x: F.embedding((x > 0).long(), w) + w[[0, 3]].sum(),
    "sparse gradient": lambda w, x: F.embedding((x > 0).long(), w, sparse=w.is_cpu),
    "python": lambda w, x: x * w.tolist()[0][1] * w[1, 1].item() * w.data[0] * w[len(w) - 1],
    "numpy": lambda w, x: x @ w * float(w.detach().cpu().numpy()[2, 3]),
    "a copy written": lambda w, x: x @ w.clone().mul_(2),
    "complex": lambda w, x: (x.cdouble() @ (w.cdouble() * 1j + w.cdouble().conj())).abs(),
    "penalty": lambda w, x: torch.autograd.grad(
        (x.requires_grad_() @ w).tanh().sum(), x, create_graph=True
    )[0],
    "inner step": lambda w, x: x @ (w - torch.func.grad(lambda w: (x @ w).sin().sum())(w)),
    "inner fshard.grad": lambda w, x: fshard.grad(lambda w: (x @ w).sin().sum())(w),
    "inner vmap": lambda w, x: torch.func.vmap(lambda row: (row @ w).sin())(x),
    "checkpoint": lambda w, x: checkpoint(lambda: (x @ w).sin() @ w, use_reentrant=False),
    "reentrant": lambda w, x: checkpoint(lambda y: y.sin() @ w, x @ w, use_reentrant=True),
    "compiled": lambda w, x: torch.compile(lambda w, x: (x @ w).sin(), backend="aot_eager")(w, x),
    "cond": lambda w, x: torch.cond(x.sum() > 0, lambda x, w: x @ w, lambda x, w: -x @ w, (x, w)),
}


@pytest.mark.parametrize("use", USES)
@on_both(2)
def test_a_weight_can_be_used_as_any_tensor(mesh, use):
    def loss(params, x):
        return USES[use](params["w"], x.clone()).square().mean()

    params, xs = {"w": randn(5, 5, seed=0), "unused": randn(3, seed=1)}, batches(mesh)
    found = fshard.value_and_grad(lazy(loss))(fshard.shard(params, mesh), xs[mesh.rank])
    close(found, optree.tree_map(torch.Tensor.to_dense, autograd(over(loss, xs), params)))


@on_both(slow(2), "2x2")
def test_frozen_and_tied_weights_and_the_gradients_of_inputs(mesh):
    def loss(params, x, frozen):
        x = layer(frozen["layers"][0], layer(params["layers"][0], x))
        return mlp_loss(params, layer(frozen["layers"][1], x))

    params, frozen, xs = mlp(), mlp(seed=7), batches(mesh)
    p, q, x = *fshard.shard((params, frozen), mesh), xs[mesh.rank]
    fshard.grad(lazy(loss))(p, x, q)
    with moves() as seen:
        close(
            fshard.grad(lazy(loss))(p, x, q),
            autograd(lambda p: over(loss, xs)(p, frozen), params)[1],
        )
    reduced = [at.path for comm, _ in seen if comm.kind == "reduce_scatter" for at in comm.layouts]
    assert sorted(reduced) == [f"0.layers.{i}.{k}" for i in range(3) for k in "bw"]
    expected = autograd(lambda x: loss(params, x, frozen), x)[1]
    close(fshard.grad(lazy(loss), argnums=1)(p, x, q), expected)
    close(by_backward(lambda x: lazy(loss)(p, x, q), x), expected)


@on_both(2, quick=2)
def test_a_narrower_cast_is_gathered_narrow(mesh):
    params, xs = mlp(dtype=torch.float32), batches(mesh, dtype=torch.float32)
    narrow = fshard.cast(mlp_loss, torch.bfloat16)
    pieces = [autograd(lambda p, x=x: narrow(p, x), params)[1] for x in xs]
    with moves() as seen:
        grads = fshard.grad(lazy(narrow))(fshard.shard(params, mesh), xs[mesh.rank])
    close(grads, optree.tree_map(lambda a, b: (a + b) / 2, *pieces), 1e-6)
    sent = {(comm.kind, comm.dtype) for comm, _ in seen if comm.kind != "all_reduce"}
    assert sent == {("all_gather", torch.bfloat16), ("reduce_scatter", torch.float32)}


@on_both(2, slow("sockets 3"))
def test_remat_inside_and_outside_makes_the_same_draws(mesh):
    params, xs = mlp(), batches(mesh)
    p, x = fshard.shard(params, mesh), xs[mesh.rank]

    def seeded(loss):
        return lambda p, x: (torch.manual_seed(int(x.abs().sum())), loss(p, x))[1]

    expected = autograd(over(seeded(stacked(noisy_block)), xs), params)[1]
    for loss in (
        lazy(stacked(fshard.remat(noisy_block))),
        fshard.remat(lazy(stacked(noisy_block))),
        stacked(fshard.remat(lazy(noisy_block))),
        stacked(lazy(noisy_block)),
    ):
        close(fshard.grad(seeded(loss))(p, x), expected)
        close(by_backward(seeded(loss), p, x), expected)


@on_both(2)
def test_it_is_plain_fsdp_where_it_cannot_serve(mesh):
    params, xs, v = mlp(), batches(mesh), mlp(seed=3)
    p, tangent, x = *fshard.shard((params, v), mesh), xs[mesh.rank]
    f, objective = lazy(mlp_loss), over(mlp_loss, xs)
    close(torch.func.grad(f)(p, x), autograd(objective, params)[1])
    plans = [fshard.jit(fshard.grad(g)).plan(p, x) for g in (f, fshard.fsdp(mlp_loss))]
    assert plans[0].collectives == plans[1].collectives
    second = autograd(lambda p: dot(torch.func.grad(objective)(p), v), params)[1]
    close(fshard.grad(lambda p: fshard.tree.vdot(fshard.grad(f)(p, x), tangent))(p), second)
    leaves = optree.tree_map(lambda x: x.detach().requires_grad_(), p)
    with refused("create_graph", "Nest fshard.grad"):
        torch.autograd.grad(f(leaves, x), optree.tree_leaves(leaves), create_graph=True)


@on_both(2)
def test_a_graph_that_is_kept_can_run_backward_twice(mesh):
    params, xs = mlp(), batches(mesh)
    p = optree.tree_map(lambda x: x.requires_grad_(), fshard.shard(params, mesh))
    loss = lazy(mlp_loss)(p, xs[mesh.rank])
    loss.backward(retain_graph=True)
    loss.backward()
    twice = autograd(lambda p: 2 * over(mlp_loss, xs)(p), params)[1]
    close(optree.tree_map(lambda x: x.grad, p), twice)


def assign_data(w):
    w.data = torch.zeros_like(w)


WRITES = [
    *(lambda w: w.add_(1), lambda w: w.t()[0].zero_(), lambda w: w.data.mul_(2), assign_data),
    *(lambda w: torch.neg(w, out=w), lambda w: w.__setitem__(0, 1.0)),
    lambda w: F.embedding(torch.tensor([0], device=w.device), w, max_norm=0.1),
    lambda w: w.data.clamp_(-0.01, 0.01),
]


@on_both(2)
def test_a_write_that_changes_nothing_is_allowed(mesh):
    def guarded(params, x):
        first = mlp_loss(params, x)
        params["layers"][1]["w"].data.clamp_(-120, 120).mul_(1)
        return first + mlp_loss(params, 2 * x)

    params, xs = mlp(), batches(mesh)
    found = fshard.value_and_grad(lazy(guarded))(fshard.shard(params, mesh), xs[mesh.rank])
    close(found, autograd(over(guarded, xs), params))


@on_both(2, quick=2)
def test_a_write_or_a_late_use_names_the_leaf(mesh):
    params, x, kept = mlp(), batches(mesh)[mesh.rank], []
    p = fshard.shard(params, mesh)
    for write in WRITES:
        with refused("wrote in place", '"layers.1.w"'):
            lazy(lambda p: write(p["layers"][1]["w"]))(p)
    lazy(lambda p: kept.append(p["layers"][2]["b"][1:]))(p)
    with refused('"layers.2.b"', "has ended"):
        kept[0] + 1

    leaves = optree.tree_map(lambda x: x.clone().requires_grad_(), p)
    loss = lazy(mlp_loss, prefetch=0)(leaves, x)
    optree.tree_leaves(leaves["layers"][1]["w"])[0].detach().add_(1)
    with refused('"layers.1.w"', "written in place", "after backward"):
        loss.backward()
    with refused("lazy is 1"):
        fshard.fsdp(mlp_loss, lazy=1)
    with refused("offloaded", "offload outermost"):
        lazy(mlp_loss)(fshard.to_host(p), x)
    close(lazy(mlp_loss)(p, x), mlp_loss(params, x))


@on(2)
def test_ranks_must_pass_the_same_leaves_in_the_same_mode(mesh):
    p, x = fshard.shard(mlp(), mesh), batches(mesh)[0]
    with refused('"layers.0.b"', '"layers.1.b"', "rank 1"):
        lazy(layer)(p["layers"][mesh.rank], x)
    with torch.set_grad_enabled(bool(mesh.rank)), refused("grad mode", "rank 1"):
        lazy(mlp_loss)(p, x)
