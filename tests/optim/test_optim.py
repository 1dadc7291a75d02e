import math

import optree
import pytest
import torch

import fshard
from fshard import optim

from support.oracle import MODES, autograd, close, counted, randn, refused
from support.pool import WORLDS, on_both, slow
from support.samples import random_tree

TWINS = [
    (optim.sgd, torch.optim.SGD, {}),
    (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (optim.sgd, torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "maximize": True}),
    (optim.adamw, torch.optim.AdamW, {}),
    (optim.adamw, torch.optim.AdamW, {"betas": (0.5, 0.6), "amsgrad": True, "maximize": True}),
]
SCHEDULE = optim.warmup_cosine(0.1, 2, 5, final=0.01)
RATES = [0.05, 0.1, 0.1, 0.01 + 0.09 * 0.75, 0.01 + 0.09 * 0.25, 0.01, 0.01]


def tree_of(seed):
    return random_tree(seed, [torch.float64])


@pytest.mark.parametrize(("make", "twin", "options"), TWINS)
@on_both(slow(1), 2, slow(4), slow("2x2"))
def test_optimizers_and_clipping_follow_torch_on_awkward_shapes(mesh, make, twin, options):
    leaves = optree.tree_map(lambda w: w.clone().requires_grad_(), tree_of(0))
    theirs, norms = twin(leaves.values(), lr=1, **options), []
    for i, rate in enumerate(RATES[:4]):
        for name, grad in tree_of(10 + i).items():
            leaves[name].grad = grad.clone()
        norms.append(torch.nn.utils.clip_grad_norm_(leaves.values(), 10 + 20 * (i % 2) * 9))
        theirs.param_groups[0]["lr"] = rate
        theirs.step()

    ours = make(SCHEDULE, **options)

    def step(p, moments, grads, limit):
        grads, norm = optim.clip_by_global_norm(grads, limit)
        return *ours.step(p, grads, moments), norm

    def differentiated(*args):
        return torch.func.vjp(lambda p: step(p, *args[1:]), args[0])[0]

    jitted, recordings = counted(step, donate=(0, 1))
    for run in (step, jitted, differentiated):
        p = fshard.shard(tree_of(0), mesh)
        moments = ours.init(p)
        for i, expected in enumerate(norms):
            limit = torch.tensor(10.0 + 20 * (i % 2) * 9)
            p, moments, norm = run(p, moments, fshard.shard(tree_of(10 + i), mesh), limit)
            close(norm, expected)
        # A GPU's fused AdamW reads the rate as a float32.
        rounded = mesh.device.type == "cuda" and make is optim.adamw
        close(p, optree.tree_map(torch.detach, leaves), 1e-7 if rounded else 1e-10)
    assert len(recordings) == 1


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    assert [SCHEDULE(torch.tensor(i)).item() for i in range(7)] == pytest.approx(RATES)


def test_a_step_of_adamw_can_be_differentiated():
    w, grad, adamw = randn(4, seed=0), randn(4, seed=1), optim.adamw(0.1, eps=0.5)

    def after(g):
        return adamw.step(w, g, adamw.init(w))[0].square().sum()

    expected = autograd(lambda g: (w * 0.999 - 0.1 * g / (g.abs() + 0.5)).square().sum(), grad)[1]
    close([gradient(after)(grad) for gradient in (torch.func.grad, fshard.grad)], [expected] * 2)
    assert fshard.grad(after)(grad * 0).isfinite().all()


@on_both(*WORLDS)
def test_an_inf_in_one_shard_reaches_every_ranks_norm(mesh):
    grads = tree_of(0)
    grads["t3"][-1, 0] = math.inf
    for mode in MODES:
        assert not mode(optim.clip_by_global_norm)(fshard.shard(grads, mesh), 1.0)[1].isfinite()


@on_both(2)
def test_trees_that_do_not_match_are_refused(mesh):
    p, adamw = fshard.shard({"a": torch.ones(4), "b": torch.ones(4, 2)}, mesh), optim.adamw()
    moments = adamw.init(p)
    other = fshard.shard({"b": torch.ones(4, 2)}, mesh, rule=lambda path, x: {"shard": 1})
    for grads, words in [
        ({"a": p["a"]}, ["grads", 'lacks "b"']),
        (p | {"b": torch.ones(2, 2)}, ['"b"', "plain tensor"]),
        (p | other, ['"b"', "same rule"]),
        (fshard.tree.map(torch.Tensor.half, p), ['"a"', "float16"]),
    ]:
        with refused(*words):
            adamw.step(p, grads, moments)
    with refused("third argument"):
        adamw.step(p, moments, p)
    with refused('"a"', '"c"', "plain"):
        adamw.init(p | {"c": torch.ones(1)})
    with refused("lr is -1"):
        optim.sgd(-1)
