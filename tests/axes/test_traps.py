"""What docs/parallelism.md warns of, each with the wrong value that it names and the right one."""

import warnings

import pytest
import torch

import fshard

from support.oracle import MODES, autograd, close, randn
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
def test_torch_func_warns_of_a_constant_beside_a_differentiated_operand(mesh):
    def loss(x):
        return (x * fshard.ppermute(x.detach() if mesh.rank else x, mesh, [(0, 1)]).detach()).sum()

    for mode in MODES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mode(torch.func.grad(loss))(torch.ones(2))
        assert any("constant on this" in str(x.message) for x in caught) == bool(mesh.rank)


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
def test_a_norm_over_different_meshes_is_warned_of(mesh):
    whole, line = (fshard.shard(torch.ones(2), at) for at in (mesh, mesh["shard"]))
    with pytest.warns(fshard.FshardWarning, match='leaf "line" on .* can differ by rank'):
        fshard.optim.clip_by_global_norm({"whole": whole, "line": line}, 1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        close(fshard.tree.norm([line, line]), torch.tensor(2.0))
