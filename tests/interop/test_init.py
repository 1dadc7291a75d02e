"""Models that are built without weights, and initialised or loaded a tensor at a time."""

import random
import weakref

import pytest
import torch
from torch import nn

import fshard
from fshard import FshardError, optim

from support.pool import on, run, slow

IDS = torch.tensor([0, 3, 6, 5])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.before = self.after = nn.Parameter(torch.rand(4))
        self.fixed = nn.Parameter(torch.rand(()), requires_grad=False)
        self.register_buffer("table", torch.arange(4.0).cos(), persistent=False)

    def forward(self, ids):
        hidden = (self.embed(ids) * self.before + self.table) * self.after + self.fixed
        return nn.functional.cross_entropy(self.head(hidden), ids)


def normal(path, x):
    return x.normal_()


@on(2, slow("sockets 3"))
def test_a_tied_model_built_on_meta_and_loaded_trains_as_the_whole_one(mesh, tmp_path):
    reference = Tied()
    fshard.save(tmp_path, fshard.from_module(reference)[1:3], mesh=mesh)

    apply, params, frozen, buffers = fshard.from_module(fshard.meta_module(Tied))
    assert all(x.is_meta for x in (params | frozen).values())
    assert (set(params), set(frozen)) == ({"embed.weight", "head.bias", "before"}, {"fixed"})
    params, frozen = fshard.load(tmp_path, fshard.init((params, frozen), mesh, normal))

    def step(params, moments, frozen):
        loss = fshard.fsdp(lambda params, frozen: apply(params | frozen, buffers, IDS)[0])
        return adamw.step(params, fshard.grad(loss)(params, frozen), moments)[0]

    adamw = optim.adamw(0.1)
    reference(IDS).backward()
    torch.optim.AdamW(reference.parameters(), 0.1).step()
    for f in (step, fshard.jit(step)):
        stepped = fshard.gather(f(params, adamw.init(params), frozen))
        torch.testing.assert_close(stepped, fshard.from_module(reference)[1])


def test_a_buffer_that_would_have_no_values_is_named():
    def copying():
        module = nn.Linear(2, 2)
        module.register_buffer("first", module.weight.detach().clone(), persistent=False)
        module.scale = module.bias.detach().abs()
        return nn.Sequential(module)

    with pytest.raises(FshardError, match=r"0\.first, 0\.scale"):
        fshard.meta_module(copying)
    with torch.device("meta"), pytest.raises(FshardError, match="table"):
        fshard.meta_module(Tied)


@on(2)
def test_a_buffer_left_on_meta_is_named_when_the_model_runs(mesh):
    with torch.device("meta"):
        apply, params, frozen, buffers = fshard.from_module(Tied())
    weights = fshard.init(params | frozen, mesh, normal)
    with pytest.raises(FshardError, match="table"):
        fshard.fsdp(apply)(weights, buffers, IDS)


def test_meta_module_leaves_no_trace_even_when_the_constructor_fails():
    before = torch.get_rng_state()
    fshard.meta_module(Tied)
    with pytest.raises(ZeroDivisionError):
        fshard.meta_module(lambda: 1 / 0)
    assert torch.equal(torch.get_rng_state(), before)
    assert not nn.Linear(1, 1).weight.is_meta


def blanks(*names):
    return {name: torch.empty(5, 3, device="meta") for name in names}


def initialised(mesh, names, seed, dim=0):
    torch.manual_seed(mesh.rank)
    before, alive = torch.get_rng_state(), []

    def orthogonal(path, x):
        assert all(earlier() is None for earlier in alive), "An earlier whole is still held."
        alive.append(weakref.ref(x.untyped_storage()))
        nn.init.orthogonal_(x)

    tree = fshard.init(blanks(*names), mesh, orthogonal, seed=seed, rule=lambda *_: {"shard": dim})
    assert torch.equal(torch.get_rng_state(), before)
    return fshard.gather(tree)


def test_values_depend_on_the_seed_and_the_path_alone():
    (expected,) = run(1, initialised, "bc", 1)
    torch.testing.assert_close(expected["b"].T @ expected["b"], torch.eye(3))
    assert not torch.equal(expected["b"], expected["c"])
    assert not torch.equal(expected["b"], run(1, initialised, "bc", 2)[0]["b"])
    for world, dim in [(2, 0), (4, 1), ("2x2", 0)]:
        for tree in run(world, initialised, "abc", 1, dim):
            assert all(torch.equal(tree[name], x) for name, x in expected.items())


@on(2)
def test_an_initialiser_that_cannot_be_right_is_refused_on_every_rank(mesh):
    def half(path, x):
        x[:2] = 0

    random.seed(mesh.rank)
    cases = [
        (half, 0, '"w" without values'),
        (lambda path, x: torch.ones(3), 0, r"shape \(5, 3\)"),
        (lambda path, x: x.fill_(random.random()), 0, "only from torch's generator"),
        (normal, mesh.rank, "same seed"),
        (normal, 0.5, "Pass an int"),
    ]
    for fn, seed, words in cases:
        with pytest.raises(FshardError, match=words):
            fshard.init(blanks("w"), mesh, fn, seed=seed)
