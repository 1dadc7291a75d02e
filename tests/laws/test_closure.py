"""The Closure law: torch.func's transforms nest over ours, with respect to sharded leaves too."""

import optree
import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import fshard
from fshard import optim

from support.oracle import MODES, autograd, batches, close, dot, mlp, mlp_loss, over, randn, refused
from support.pool import WORLDS, long, on_both, slow


def setting(mesh):
    params, direction, xs = mlp(depth=2), mlp(depth=2, seed=7), batches(mesh)
    return params, direction, xs, *fshard.shard((params, direction), mesh)


@on_both(1, slow(2), slow("sockets 3"), slow("c10d 3"), long(4), slow("2x2"))
def test_hessian_vector_products_by_every_route(mesh):
    params, direction, xs, p, v = setting(mesh)
    expected = func.jvp(func.grad(over(mlp_loss, xs)), (params,), (direction,))[1]

    def loss(p):
        return fshard.fsdp(mlp_loss)(p, xs[mesh.rank])

    def routes(p, v):
        found = [func.grad(lambda p: func.jvp(loss, (p,), (v,))[1])(p)]
        for inner in (func.grad(loss), fshard.grad(loss)):
            found += [func.jvp(inner, (p,), (v,))[1], func.vjp(inner, p)[1](v)[0]]
            for outer in (func.grad, fshard.grad):
                found.append(outer(lambda p, g=inner: fshard.tree.vdot(g(p), v))(p))
        return found

    for mode in MODES:
        close(mode(routes)(p, v), [expected] * 9)


@on_both("sockets 3")
def test_dual_tensors_pass_through_gathers_and_collectives(mesh):
    params, direction, xs, p, v = setting(mesh)
    expected = func.jvp(over(mlp_loss, xs), (params,), (direction,))[1]
    with forward_ad.dual_level():
        value = fshard.fsdp(mlp_loss)(fshard.tree.map(forward_ad.make_dual, p, v), xs[mesh.rank])
        close(forward_ad.unpack_dual(fshard.pmean(value, mesh)).tangent, expected)


@on_both("sockets 3", slow("2x2"))
def test_third_derivatives(mesh):
    params, direction, xs, p, v = setting(mesh)

    def third(f, v):
        def along(g):
            return lambda p: func.jvp(g, (p,), (v,))[1]

        return [along(along(func.grad(f))), func.grad(along(along(f))), along(func.grad(along(f)))]

    expected = third(over(mlp_loss, xs), direction)[0](params)
    for route in third(lambda p: fshard.fsdp(mlp_loss)(p, xs[mesh.rank]), v):
        close(route(p), expected)


@pytest.mark.parametrize("gradient", [func.grad, fshard.grad])
@on_both(*WORLDS)
def test_a_maml_step_with_a_learned_rate(mesh, gradient):
    params, _, support, p, _ = setting(mesh)
    query, rate = batches(mesh, seed=1), torch.tensor(0.2, dtype=torch.float64)

    def reference(both):
        rate, params = both
        grads = func.grad(over(mlp_loss, support))(params)
        return over(mlp_loss, query)(optree.tree_map(lambda a, g: a - rate * g, params, grads))

    def outer(rate, p):
        loss = fshard.fsdp(mlp_loss)
        grads = gradient(loss)(p, support[mesh.rank])
        if gradient is func.grad:
            return loss(fshard.tree.map(lambda a, g: a - rate * g, p, grads), query[mesh.rank])
        sgd = optim.sgd(rate)
        return loss(sgd.step(p, grads, sgd.init(p))[0], query[mesh.rank])

    for mode in MODES:
        by_rate, by_params = mode(gradient(outer, argnums=(0, 1)))(rate, p)
        close((fshard.pmean(by_rate, mesh), by_params), autograd(reference, (rate, params))[1])


@on_both(*WORLDS)
def test_a_gradient_penalty(mesh):
    params, _, xs, p, _ = setting(mesh)

    def penalized(loss, gradient):
        return lambda p, x: loss(p, x) + gradient(loss, argnums=1)(p, x).square().sum()

    expected = autograd(over(penalized(mlp_loss, func.grad), xs), params)[1]
    for mode in MODES:
        outside = func.grad(penalized(fshard.fsdp(mlp_loss), func.grad))
        inside = fshard.grad(fshard.fsdp(penalized(mlp_loss, fshard.grad)))
        close([mode(f)(p, xs[mesh.rank]) for f in (outside, inside)], [expected] * 2)


@on_both(*WORLDS, quick=2)
def test_per_sample_gradients(mesh):
    params, _, xs, p, _ = setting(mesh)
    per_sample = func.vmap(func.grad(mlp_loss), in_dims=(None, 0))
    rows = [per_sample(params, x) for x in xs]
    mean = optree.tree_map(lambda *gs: sum(gs) / len(gs), *rows)

    def clipped(grads):
        return optree.tree_map(lambda g: g.clamp(-0.05, 0.05).mean(0), grads)

    def private(p, x):
        return fshard.scatter(fshard.fsdp(lambda w: clipped(per_sample(w, x)))(p), p)

    for mode in MODES:
        for gradient in (func.grad, fshard.grad):
            batched = func.vmap(gradient(fshard.fsdp(mlp_loss)), in_dims=(None, 0))
            ours = mode(batched)(p, xs[mesh.rank])
            assert ours["layers"][0]["w"].shape == (4, 5, 5)
            close(ours, mean)
        expected = optree.tree_map(lambda *gs: sum(gs) / len(gs), *map(clipped, rows))
        close(mode(private)(p, xs[mesh.rank]), expected)


@pytest.mark.slow
@on_both("sockets 3", "2x2")
def test_an_ensemble_of_sharded_models(mesh):
    members, xs = [mlp(seed=seed) for seed in range(3)], batches(mesh)
    stacked = optree.tree_map(lambda *ws: torch.stack(ws), *members)
    p = fshard.shard(stacked, mesh, rule=lambda path, w: {"shard": 1} if w.ndim > 1 else {})
    expected = func.vmap(func.grad(over(mlp_loss, xs)))(stacked)

    def loss(p):
        return fshard.fsdp(mlp_loss)(p, xs[mesh.rank])

    for mode in MODES:
        close(mode(func.vmap(func.grad(loss)))(p), expected)
        close(mode(func.grad(lambda p: func.vmap(loss)(p).sum()))(p), expected)


@on_both(2)
def test_jacobians_work_over_plain_outputs_and_otherwise_raise(mesh):
    w, x = randn(4, 4, seed=0), randn(4, seed=1)
    p, f = fshard.shard({"w": w}, mesh), fshard.fsdp(lambda p, x: (p["w"] @ x).sin())
    by_weight, by_input = func.jacrev(lambda w, x: (w @ x).sin(), argnums=(0, 1))(w, x)
    close(func.jacrev(f)(p, x), {"w": by_weight})
    close(func.jacfwd(f, argnums=1)(p, x), by_input)
    total = func.grad(lambda p, x: f(p, x).sum())
    for wrong in (func.jacfwd(f), func.jacrev(total), func.hessian(f)):
        with refused('"w"', "jacfwd"):
            wrong(p, x)
    with refused('"w"', "vmap only over"):
        func.vmap(f, in_dims=(0, None))(p, x)


@on_both(2, slow("sockets 3"))
def test_ranks_may_take_different_branches(mesh):
    experts = [randn(5, 5, seed=i) for i in range(4)]
    direction, xs = [randn(5, 5, seed=9 + i) for i in range(4)], batches(mesh)
    p, v = fshard.shard((experts, direction), mesh)

    def routed(ws, rank):
        return xs[rank].sum() if rank == 2 else (xs[rank] @ ws[rank]).tanh().sum()

    def loss(p):
        return fshard.fsdp(routed)(p, mesh.rank)

    objective = over(routed, range(mesh.size))
    second = autograd(lambda ws: dot(func.grad(objective)(ws), direction), experts)[1]
    for gradient in (func.grad, fshard.grad):
        close(gradient(loss)(p), autograd(objective, experts)[1])
        close(gradient(lambda p, g=gradient: fshard.tree.vdot(g(loss)(p), v))(p), second)
    close(func.jvp(func.grad(loss), (p,), (v,))[1], second)
    with refused('leaf "0.0"', 'leaf "0.1"'):
        fshard.jit(fshard.grad(loss))(p)


@on_both(2)
def test_jit_steps_aside_under_differentiation(mesh):
    params, _, xs, p, _ = setting(mesh)
    loss, expected = fshard.jit(fshard.fsdp(mlp_loss)), autograd(over(mlp_loss, xs), params)[1]
    loss(p, xs[mesh.rank])
    for gradient in (func.grad(loss), fshard.grad(loss), fshard.jit(fshard.grad(loss))):
        close(gradient(p, xs[mesh.rank]), expected)
    shift = torch.zeros(5, dtype=torch.float64, device=mesh.device, requires_grad=True)
    fshard.jit(lambda p, x: fshard.fsdp(mlp_loss)(p, x + shift))(p, xs[mesh.rank]).backward()
    close(shift.grad, func.grad(mlp_loss, argnums=1)(params, xs[mesh.rank]).sum(0))
