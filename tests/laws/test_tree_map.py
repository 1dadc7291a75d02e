"""`tree.map` gives what its function gives for the full tensors, or raises."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fshard

from support.oracle import MODES, autograd, close, randn, refused
from support.pool import in_a_new_process, on, on_both, slow


def written(change):
    def f(w):
        change(y := w.clone())
        return y

    return f


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(*_):
        pass

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent


def ramp(w, *shape):
    return torch.arange(torch.Size(shape).numel(), device=w.device).view(shape)


ELEMENTWISE = [
    lambda w: (w.sin() * 2 - 1 / (1 + w**2)).clamp(max=0.5).to(torch.float32).type_as(w),
    lambda w: torch.where(w > 0, w, 0).lerp(torch.ones_like(w), 0.25),
    lambda w: F.silu(w).masked_fill(w < -1, 3) + F.dropout(w, training=False),
    lambda w: w / w.shape[0] + w.numel() + len(w) - w.size(-1) * w.ndim + w.nbytes,
    lambda w: w * ramp(w, *w.shape) + ramp(w, w.shape[1]) - ramp(w, len(w), 1),
    lambda w: w + torch.zeros(w.shape, device=w.device).data,
    written(lambda y: y.mul_(3).__setitem__(y < 0, 0)),
    Doubling.apply,
    lambda w: (1 - w) * 2**w + w.detach() // 2 + w % 3 - abs(-w) * ~(w > 0),
]
OTHERS = [
    lambda w: w / w.norm(),
    lambda w: w @ w.T @ w,
    lambda w: w.tril(),
    lambda w: w.index_fill(0, torch.tensor(0, device=w.device), 0),
    lambda w: w.softmax(0) + w.softmax(1) - w.flatten().max(),
    lambda w: w.cumsum(0).flip(1).roll(1, 0) + w[0] + w[:, :1],
    lambda w: w[:3].sum() * w + w[: len(w)],
    lambda w: w.reshape(w.shape) + w.view(-1).view_as(w).sort(0).values,
    lambda w: F.normalize(w, dim=0) + F.layer_norm(w, w.shape),
    lambda w: w.new_ones(w.shape).add_(w),
    written(lambda y: y.__setitem__(0, 0)),
    written(lambda y: y.div_((2 * y).abs().max()).fill_diagonal_(7)),
]
READING = [
    lambda w: w / w.norm().item(),
    lambda w: w if (w > 1.5).any() else -w,
    lambda w: w * float(w.equal(w.clamp(max=1.5))),
    lambda w: torch.tensor(w.tolist()[::-1], dtype=w.dtype, device=w.device),
    lambda w: w * len(w[w > 0]),
    lambda w: w / nn.Parameter(w, requires_grad=False).norm(),
]


def layouts(mesh):
    """Uneven shards and empty ones, of rows, of columns and of both."""
    axes = sorted(mesh.names)
    rules = [
        {"shard": 0},
        {"shard": 1},
        {},
        *([dict(zip(axes, (0, 1), strict=False))] * (len(axes) > 1)),
    ]
    for rule, shape in [*((rule, (5, 3)) for rule in rules), (rules[0], (1, 4))]:
        yield (w := randn(*shape, seed=1)), fshard.shard(w, mesh, rule=lambda *_: rule)


@on_both(2, slow("sockets 3"), slow("2x2"))
def test_any_function_gives_the_full_tensors_result(mesh):
    for w, p in layouts(mesh):
        for f in ELEMENTWISE + OTHERS + READING:
            close(fshard.tree.map(f, p), f(w), 1e-6)
        close(fshard.tree.map(OTHERS[0], fshard.to_host(p)), OTHERS[0](w))
        assert fshard.tree.map(lambda w: (w.numel(), w.shape), p) == (w.numel(), w.shape)
        assert fshard.tree.map(lambda w: w.sum().item(), p) == pytest.approx(w.sum().item())
    (w, p), functions = next(layouts(mesh)), ELEMENTWISE + OTHERS
    planned = fshard.jit(lambda p: [fshard.tree.map(f, p) for f in functions])
    close(planned(p), [f(w) for f in functions], 1e-6)


@on(2, slow("2x2"))
def test_gradients_are_those_of_the_full_tensors(mesh):
    def f(w):
        return sum(g(w) for g in ELEMENTWISE + OTHERS)

    for w, p in itertools.islice(layouts(mesh), mesh.size**2 // 4):
        expected = autograd(lambda w: f(w).sin().sum(), w)[1]
        loss = fshard.fsdp(lambda y: y.sin().sum())
        for grad in (fshard.grad, torch.func.grad, lambda g: fshard.jit(fshard.grad(g))):
            close(grad(lambda p: loss(fshard.tree.map(f, p)))(p), expected, 1e-5)


@on(2)
def test_the_function_may_use_the_tree_itself_and_numbers_from_tensors(mesh):
    def f(p, rate):
        return fshard.tree.map(lambda w: w.add(w, alpha=rate.item()) / fshard.tree.norm(p), p)

    p = fshard.shard(w := randn(5, 3, seed=0), mesh)
    for mode in MODES:
        close(mode(f)(p, torch.tensor(2.0)), 3 * w / w.norm())


def test_elementwise_work_sends_nothing():
    p = fshard.shard(randn(6, 3, seed=0), fshard.abstract_mesh({"shard": 4}))
    for f in [*ELEMENTWISE, torch.randn_like, F.dropout, written(torch.Tensor.normal_)]:
        assert not fshard.jit(lambda p: fshard.tree.map(f, p)).plan(p).collectives
    plan = fshard.jit(lambda p: fshard.tree.map(OTHERS[0], p)).plan(p)
    assert [collective.kind for collective in plan.collectives] == ["all_gather"]


def operators_that_run_on_shards():
    from torch.testing._internal.common_methods_invocations import op_db

    mesh, on_shards = fshard.abstract_mesh({"shard": 2}), set()
    for op in op_db:
        apart = re.search("empty|rand|dropout|normal|uniform|bernoulli|exponential|jiter", op.name)
        if apart or torch.float32 not in op.supported_dtypes("cpu"):
            continue
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 8):
            w, args, kwargs = sample.input, sample.args, sample.kwargs
            if not torch.is_tensor(w) or w.numel() < 2 or w.layout != torch.strided:
                continue
            p = fshard.shard(w, mesh)
            try:
                ours = fshard.tree.map(lambda w: op.op(w, *args, **kwargs), p)
            except fshard.FshardError:  # An abstract mesh cannot gather.
                continue
            if isinstance(ours, fshard.Sharded):
                expected = op.op(w, *args, **kwargs).narrow(-w.ndim, 0, (len(w) + 1) // 2)
                torch.testing.assert_close(ours.local, expected, equal_nan=True, msg=op.name)
                on_shards.add(op.name)
    return on_shards


@pytest.mark.long
def test_each_of_torchs_operators_gives_the_shard_of_its_result_or_gathers():
    # Importing the samples freezes the flags of torch's backends, for good.
    assert len(in_a_new_process(operators_that_run_on_shards)) > 170


@on(2)
def test_what_cannot_be_right_is_refused(mesh):
    p = fshard.shard(randn(4, 3, seed=0), mesh)
    traced = torch.jit.trace(lambda w: w / w.norm(), torch.ones(2, 2))
    for f, words in [
        (lambda w: w / fshard.psum(w.sum(), mesh), "needs no psum"),
        (lambda w: fshard.pmean(w, mesh), "collective"),
        (written(lambda y: y[0].zero_()), "Clone the view"),
        (lambda w: (w.T, w.data.zero_())[0].T, "Clone the view"),
        (lambda w: w.data_ptr(), "memory"),
        (torch.func.vmap(lambda row: row.cumsum(0)), "torch.func"),
        (torch.func.grad(lambda w: w.norm()), "torch.func"),
        (traced, "compiled code"),
        (lambda w: w.sum(0), r"\(3,\)"),
        (lambda w: p.local, r"\(2, 3\)"),
    ]:
        for mode in MODES:
            with refused("tree.map", words):
                mode(lambda p: fshard.tree.map(f, p))(p)


@on("2x2")
def test_a_mean_over_other_lines_is_elementwise(mesh):
    w, lines = randn(5, 3, seed=0), mesh["replicate"]
    p = fshard.tree.map(lambda w: w + lines.rank, fshard.shard(w, mesh["shard"]))
    for mode in MODES:
        mean = mode(lambda p: fshard.tree.map(lambda w: fshard.pmean(w, lines) / len(w), p))
        close(mean(p), (w + 0.5) / 5)


NOISE = [
    torch.randn_like,
    lambda w: F.dropout(w + 1),
    lambda w: torch.randn(w.shape, dtype=w.dtype, device=w.device),
    lambda w: torch.empty(w.shape, device=w.device).uniform_(),
    lambda w: torch.bernoulli(w + 0.5),
    written(torch.Tensor.exponential_),
    written(nn.init.normal_),
]


@pytest.mark.parametrize("seeds", ["one", "by rank", slow("by shard")])
@on_both("2x2")
def test_draws_differ_between_shards_and_not_between_replicas(mesh, seeds):
    p = fshard.shard(torch.zeros(4, 64), mesh)
    for mode in MODES:
        torch.manual_seed({"one": 0, "by rank": mesh.rank, "by shard": mesh["shard"].rank}[seeds])
        noise = mode(lambda p: [fshard.tree.map(f, p) for f in NOISE])
        drawn = fshard.gather(noise(p) + noise(p))
        assert len(torch.cat(drawn).unique(dim=0)) == 4 * len(drawn)
        fshard.shard(drawn, mesh)  # This raises if ranks differ.
        scalar = mode(lambda p: fshard.tree.map(lambda w: w + torch.rand(()), p))
        assert len(fshard.gather(scalar(p)).unique()) == 1


@on(2)
def test_draws_are_the_same_under_jit_and_see_the_full_size(mesh):
    p, results = fshard.shard(torch.zeros(400, 2), mesh), []
    for mode in MODES:
        torch.manual_seed(0)
        results.append(mode(lambda p: [fshard.tree.map(f, p) for f in NOISE])(p))
    close(results[0], fshard.gather(results[1]), 0)
    own = torch.Generator().manual_seed(0)
    drawn = fshard.tree.map(written(lambda y: y.normal_(generator=own)), p)
    close(drawn, torch.empty(400, 2).normal_(generator=own.manual_seed(0)), 0)
    fan_out = written(lambda y: nn.init.kaiming_uniform_(y, mode="fan_out"))
    assert 0.95 < fshard.gather(fshard.tree.map(fan_out, p)).max() / (6 / 400) ** 0.5 <= 1
