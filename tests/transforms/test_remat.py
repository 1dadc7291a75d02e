import copy
import dataclasses
import itertools
import random

import pytest
import torch
from torch import func, nn
from torch.utils.flop_counter import FlopCounterMode

import fshard

from support.live import Allocations
from support.oracle import MODES, autograd, batches, close, eager, layer, mlp, over, randn, refused
from support.pool import on_both, slow
from support.samples import noisy_block, stacked

GRADIENTS = (func.grad, fshard.grad)
WAYS = list(itertools.product(MODES, GRADIENTS))


@on_both(slow(1), "sockets 3", slow("2x2"))
def test_masks_gradients_and_later_draws_are_unchanged(mesh):
    params, xs = mlp(), batches(mesh)

    def seeded(p, rank):
        torch.manual_seed(rank)
        return stacked(noisy_block)(p, xs[rank])

    expected = autograd(over(seeded, range(mesh.size)), params)[1]
    seeded(params, mesh.rank)
    following = torch.rand(())
    losses = [
        fshard.fsdp(stacked(fshard.remat(noisy_block))),
        stacked(fshard.remat(fshard.fsdp(noisy_block))),
        fshard.remat(fshard.fsdp(stacked(fshard.remat(noisy_block)))),
    ]
    for (mode, gradient), loss in itertools.product(WAYS, losses):
        torch.manual_seed(mesh.rank)
        close(mode(gradient(loss))(fshard.shard(params, mesh), xs[mesh.rank]), expected)
        assert torch.rand(()) == following


@pytest.mark.parametrize(("mode", "gradient"), WAYS)
def test_activations_inside_a_block_are_not_kept(mode, gradient):
    def block(p, x):
        for _ in range(6):
            x = layer(p, x)
        return x

    def kept(wrap):
        f, params, x = mode(gradient(stacked(wrap(block)))), mlp(12), randn(7, 5, seed=0)
        f(params, x)
        with Allocations(lambda t: t.shape == x.shape) as activations:
            f(params, x)
        return activations.meter.peak / x.nbytes

    # One input for each block, one cotangent too under torch.func, and one block's inside.
    assert kept(fshard.remat) <= 2 * 12 + 4 * 6 < 6 * 12 <= kept(eager)


@pytest.mark.slow
@on_both(2)
def test_higher_derivatives_and_batching(mesh):
    params, direction, xs = mlp(2), mlp(2, seed=3), batches(mesh)
    p, v = fshard.shard((params, direction), mesh)
    plain, x = stacked(layer), xs[mesh.rank]
    second = func.jvp(func.grad(over(plain, xs)), (params,), (direction,))[1]
    rows = fshard.tree.map(
        lambda *gs: sum(gs) / 2, *(func.vmap(func.grad(plain), (None, 0))(params, x) for x in xs)
    )
    for loss in (
        fshard.fsdp(stacked(fshard.remat(layer))),
        stacked(fshard.remat(fshard.fsdp(layer))),
    ):
        for mode, gradient in WAYS:

            def routes(p, v, gradient=gradient, loss=loss):
                return (
                    gradient(lambda p: fshard.tree.vdot(gradient(loss)(p, x), v))(p),
                    func.jvp(lambda p: gradient(loss)(p, x), (p,), (v,))[1],
                    func.vjp(lambda p: gradient(loss)(p, x), p)[1](v)[0],
                    func.vmap(gradient(loss), (None, 0))(p, x),
                    gradient(lambda p: func.vmap(loss, (None, 0))(p, x).mean())(p),
                )

            first = autograd(over(plain, xs), params)[1]
            close(mode(routes)(p, v), (second, second, second, rows, first))


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    step: int


@on_both(2)
def test_two_passes_dataclasses_and_writes_to_a_returned_view(mesh):
    params, xs = mlp(), batches(mesh)

    def block(p, state):
        return State((layer(p, state.hidden) * state.step)[:, :], state.step + 1)

    def loss(wrap, params, x):
        def encode(x):
            state = State(x, 1)
            for p in params["layers"]:
                state = wrap(block)(p, state)
                state.hidden += 1
            return state.hidden.square().mean()

        return encode(x) + encode(x[:3] * 2)

    expected = autograd(over(lambda p, x: loss(eager, p, x), xs), params)[1]
    for mode, gradient in WAYS:
        inside = fshard.fsdp(lambda p, x: loss(fshard.remat, p, x))
        outside = lambda p, x: loss(lambda f: fshard.remat(fshard.fsdp(f)), p, x)  # noqa: E731
        for f in (inside, outside):
            close(mode(gradient(f))(fshard.shard(params, mesh), xs[mesh.rank]), expected)


@pytest.mark.parametrize(("mode", "gradient"), WAYS)
def test_a_closed_over_tensor_gets_its_gradient_or_an_error(mode, gradient):
    w, x = randn(5, seed=0), randn(5, seed=1)
    f = mode(gradient(lambda w, x: fshard.remat(lambda y: (y * w).sin())(x * w).sum()))
    if (mode, gradient) == (eager, func.grad):
        with refused("closes over", "Pass it in"):
            f(w, x)
    else:
        close(f(w, x), 2 * w * x * (x * w * w).cos())


@pytest.mark.parametrize(("mode", "gradient"), WAYS)
def test_a_tensor_stored_on_the_side_keeps_its_gradient(mode, gradient):
    def loss(wrap, w):
        side = []
        y = wrap(lambda w: side.append(w.exp().sin()) or w.cos())(w)
        return (y * side[0]).sum()

    w = randn(5, seed=0)
    close(
        mode(gradient(lambda w: loss(fshard.remat, w)))(w), func.grad(lambda w: loss(eager, w))(w)
    )


@pytest.mark.parametrize(("mode", "gradient"), WAYS)
def test_a_result_written_in_place_and_used_again_inside(mode, gradient):
    def block(w):
        y = nn.functional.layer_norm(w, (5,)).relu_()
        return y, (y * 2).sin()

    def loss(wrap):
        return lambda w: torch.dot(*wrap(block)(w))

    w = randn(5, seed=0)
    close(mode(gradient(loss(fshard.remat)))(w), func.grad(loss(eager))(w))


@pytest.mark.parametrize(("mode", "gradient"), WAYS)
def test_python_state_that_changed_is_replayed_or_refused(mode, gradient):
    def loss(w):
        settings = {"scale": 2}
        y = fshard.remat(lambda w: (w * settings["scale"]).sin())(w)
        settings["scale"] = 3
        return y.sum()

    w = randn(5, seed=0)
    if mode is eager:
        for f in (loss, lambda w: fshard.remat(lambda w: (w * random.random()).sin())(w).sum()):
            with refused("another result", "as an argument"):
                gradient(f)(w)
    else:
        close(mode(gradient(loss))(w), 2 * (2 * w).cos())


@pytest.mark.parametrize("mode", MODES)
def test_a_closed_over_buffer_is_updated_once(mode):
    def loss(wrap, count, w):
        def block(w):
            y = (w * count.clone()).sin()
            count.add_(1)
            return y * count.clone()

        return wrap(block)(wrap(block)(w)).sum()

    w, counts = randn(5, seed=0), [torch.ones(()), torch.ones(())]
    ours = mode(fshard.grad(lambda w: loss(fshard.remat, counts[0], w)))(w)
    close(ours, autograd(lambda w: loss(eager, counts[1], w), w)[1])
    assert counts == [3, 3]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3))
        self.norm = nn.utils.spectral_norm(nn.Linear(5, 5))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.penalty = x.square().mean()
        return x + self.norm(self.body(x).tanh()) * self.calls


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        return self.first(self.second(self.first(x))).square().mean() + self.second.penalty


@pytest.mark.slow
@pytest.mark.parametrize("how", ["blocks", "whole"])
@on_both(2)
def test_batch_norm_dropout_and_python_state_in_a_modules_blocks(mesh, how):
    model, xs = Net().double().to(mesh.device), batches(mesh)
    twins = [copy.deepcopy(model) for _ in xs]
    for rank, twin in enumerate(twins):
        torch.manual_seed(rank)
        twin(xs[rank]).backward()
    first, second = (dict(twin.named_parameters()) for twin in twins)
    expected = {name: (first[name].grad + second[name].grad) / 2 for name in first}

    apply, params, _, buffers = fshard.from_module(model, remat=[Block] * (how == "blocks"))
    loss = fshard.fsdp(fshard.remat(apply) if how == "whole" else apply)
    for mode, gradient in WAYS:
        torch.manual_seed(mesh.rank)
        grads, changed = mode(gradient(loss, has_aux=True))(
            fshard.shard(params, mesh), buffers, xs[mesh.rank]
        )
        kept = {name: changed[name] for name in buffers}
        close((grads, kept), (expected, dict(twins[mesh.rank].named_buffers())))
        calls = apply.method(lambda net: net.first.calls)(params, buffers | changed)[0]
        assert calls == twins[mesh.rank].first.calls == 2
    with refused("Conv1d", "Block"):
        fshard.from_module(model, remat=[nn.Conv1d])


def is_product(op):
    return op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


@on_both(1)
def test_what_save_keeps_is_not_computed_again(mesh):
    def block(p, x):
        x = torch.dropout((x @ p["w"]).sin(), 0.5, True) + torch.rand_like(x)
        return ((x @ p["w"]).add_(1).cos() @ p["w"].T).tanh().sum()  # One product is overwritten.

    def backward(f):
        return lambda p, x: autograd(lambda p: f(p, x), p)[1]

    def jitted(f):
        step = fshard.jit(fshard.value_and_grad(f))
        return lambda *args: step(*args)[1]

    params, x = {"w": randn(5, 5, seed=0)}, randn(4, 5, seed=1)
    torch.manual_seed(0)
    expected = backward(block)(params, x)
    for grad in (backward, fshard.grad, torch.func.grad, jitted):
        products = []
        for save in (None, is_product, lambda op: True):
            gradient = grad(fshard.remat(block, save=save))
            gradient(params, x)
            torch.manual_seed(0)
            with FlopCounterMode(display=False) as counter:
                close(gradient(params, x), expected)
            products.append(counter.get_total_flops())
        assert products[0] > products[1] == products[2], products
    with refused("save is", "function of an operator"):
        fshard.remat(block, save=["mm"])


@pytest.mark.parametrize("lazy", [False, True])
@on_both(2, quick=2)
def test_one_ranks_other_result_is_raised_on_all_before_any_has_a_gradient(mesh, lazy):
    def loss(w, changing):
        state = {"changed": False}
        y = fshard.remat(lambda w: (2 * w).cos() if state["changed"] else (2 * w).sin())(w)
        state["changed"] = changing
        return y.sum()

    w = randn(6, seed=0)
    gradient = fshard.grad(fshard.fsdp(loss, lazy=lazy))
    with refused("another result"):
        gradient(fshard.shard(w, mesh), mesh.rank == 1)
    close(gradient(fshard.shard(w, mesh), False), 2 * (2 * w).cos())
    for alone in (fshard.grad, func.grad):
        with refused("another result"):
            alone(loss)(w, True)
