"""The limits in docs/parallelism.md, and what some mistakes that `jit` refuses do without it."""

import math

import torch

import fshard

from support.oracle import MODES, autograd, close, randn, refused
from support.pool import on, on_both


def two_stages(mesh):
    """Weights, a batch and a loss in which the stage that waits passes constants."""
    w, x = randn(2, 3, 3, seed=0), randn(4, 3, seed=1)

    def loss(w, x):
        sent = (x @ w[0]).sin() if mesh.rank == 0 else torch.zeros_like(x)
        arrived = fshard.ppermute(sent, mesh, [(0, 1)])
        return fshard.psum((arrived @ w[0]).cos().sum() if mesh.rank else 0.0, mesh)

    return w, x, loss, lambda w: ((x @ w[0]).sin() @ w[1]).cos().sum()


@on_both(2)
def test_a_stage_that_passes_a_constant_still_sends_gradients_back(mesh):
    w, x, loss, objective = two_stages(mesh)
    p, f = fshard.shard(w, mesh), fshard.fsdp(loss, local="shard")
    product = torch.func.jvp(torch.func.grad(objective), (w,), (w,))[1]
    for mode in MODES:
        for each in (f, fshard.fsdp(loss, local="shard", lazy=True)):
            close(mode(fshard.value_and_grad(each))(p, x), autograd(objective, w))
        close(mode(fshard.accumulate(f, 2))(p, x)[1], autograd(objective, w)[1] / 2)
        twice = fshard.grad(lambda p, v: fshard.tree.vdot(fshard.grad(f)(p, x), v))
        close(mode(twice)(p, p), product)


@on(2)
def test_only_fshard_grad_takes_a_constant_beside_a_differentiated_operand(mesh):
    def loss(w):
        total = w.sum()
        sent = fshard.ppermute(torch.zeros(()) if mesh.rank else total, mesh, [(0, 1)])
        return 0 * total + 2 * sent if mesh.rank else 0 * total

    p = fshard.shard(torch.ones(2), mesh)
    for mode in MODES:
        close(mode(fshard.grad(fshard.fsdp(loss)))(p), torch.ones(2))
        with refused("constant on another", "fshard.grad"):
            mode(torch.func.grad(fshard.fsdp(loss)))(p)
    with refused("constant on another", "detach"):
        loss(torch.ones(2, requires_grad=True)).backward()


@on("2x2")
def test_stages_that_skip_their_bubbles_are_told_how_to_run_under_jit(mesh):
    stages, w, x = mesh["replicate"], randn(2, 2, 3, 3, seed=0), randn(2, 3, seed=1)

    def stage(w, x):
        return x + torch.tanh(x @ w["up"][0]) @ w["down"][0]

    def step(params):
        """One forward and one backward, for each of two microbatches."""
        w, saved = fshard.gather(params, local="replicate"), {}
        act = cotangent = torch.zeros_like(x[0])
        total = fshard.tree.map(torch.zeros_like, w)
        for t in range(4):
            i, j = t - stages.rank, t - 2 + stages.rank
            y = dx = torch.zeros_like(act)
            if 0 <= i < 2:
                y, saved[i] = torch.func.vjp(stage, w, act if stages.rank else x[i])
                cotangent = 2 * y if stages.rank else cotangent
            if 0 <= j < 2:
                grads, dx = saved.pop(j)(cotangent)
                total = fshard.tree.map(torch.add, total, grads)
            act = fshard.ppermute(y, stages, [(0, 1)])
            cotangent = fshard.ppermute(dx, stages, [(1, 0)])
        return fshard.scatter(total, params, local="replicate")

    def objective(w):
        return stage({name: y[1:] for name, y in w.items()}, stage(w, x)).square().sum() / 2

    weights = {"up": w[0], "down": w[1]}
    params = fshard.shard(weights, mesh, rule=lambda *_: {"replicate": 0, "shard": 1})
    with refused(r"keep_bytes=math\.inf"):
        fshard.jit(step)(params)
    cured = fshard.jit(step, schedule=fshard.Schedule(keep_bytes=math.inf))
    close(cured(params), autograd(objective, weights)[1])


class G(torch.autograd.Function):
    """Megatron's g: an all-reduce whose backward is the identity."""

    @staticmethod
    def forward(ctx, x, mesh):
        return fshard.psum(x, mesh)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent, None


@on(2)
def test_ported_operators_and_replicated_activations(mesh):
    w, x = randn(4, 3, seed=0), randn(3, seed=1)
    by_w, by_x = autograd(lambda both: (both[0] @ both[1]).sin().sum().cos(), (w, x))[1]

    def loss(w, x, total):
        return total((w @ x).sin().sum(), mesh).cos()

    gradient = fshard.grad(fshard.fsdp(loss, local="shard"), argnums=(0, 1))
    close(gradient(fshard.shard(w, mesh), x, G.apply)[0], by_w / 2)
    ours, partial = gradient(fshard.shard(w, mesh), x, fshard.psum)
    close((ours, fshard.pmean(partial, mesh)), (by_w, by_x))
    assert not torch.allclose(partial, by_x)


@on("2x2")
def test_a_norm_over_different_meshes_is_refused(mesh):
    whole, line = (fshard.shard(torch.ones(2), at) for at in (mesh, mesh["shard"]))
    for order in (2, 1):
        with refused('leaf "line" on .* would differ by rank'):
            fshard.optim.clip_by_global_norm({"whole": whole, "line": line}, 1.0, norm_type=order)
    close(fshard.tree.norm([line, line]), torch.tensor(2.0))
