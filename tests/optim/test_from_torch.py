"""`optim.from_torch`: each class follows its twin in one process, or is refused by name."""

import inspect

import optree
import pytest
import torch

import fshard
from fshard import optim

from support.oracle import F64, close, counted, refused
from support.pool import on, on_both, slow, slow_except
from support.samples import random_rule, random_tree

CLASSES = {
    name: cls
    for name, cls in inspect.getmembers(torch.optim, inspect.isclass)
    if cls is not torch.optim.Optimizer
}
REFUSED = {
    "Adafactor": "only one rank's shard",
    "LBFGS": "vdot",
    "Muon": "optim.muon",
    "SparseAdam": "sparse",
}
OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.5, "lr_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "ASGD": {"t0": 2, "lambd": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
}


def tree_of(seed):
    """It has a scalar, empty tensors, and ones with fewer rows than there are ranks."""
    return optree.tree_map(lambda x: x - 2, random_tree(seed, [F64]))


def rate(step):
    return 0.1 / (1 + step)


def twin(cls, steps, **options):
    leaves = optree.tree_map(lambda x: x.cpu().clone().requires_grad_(), tree_of(0))
    theirs = cls(leaves.values(), **options)
    for i in range(steps):
        for name, grad in tree_of(20 * i + 20).items():
            leaves[name].grad = grad.cpu().clone()
        theirs.param_groups[0]["lr"] = rate(i)
        theirs.step()
    return optree.tree_map(torch.detach, leaves)


def follows(mesh, cls, steps=7, **options):
    expected, ours = twin(cls, steps, **options), optim.from_torch(cls, lr=rate, **options)
    jitted, recordings = counted(ours.step, donate=(0, 2))
    for step in (ours.step, jitted):
        params = fshard.shard(tree_of(0), mesh)
        moments = ours.init(params)
        for i in range(steps):
            params, moments = step(params, fshard.shard(tree_of(20 * i + 20), mesh), moments)
        close(params, expected)
    assert len(recordings) == 1 and moments["step"] == steps


@pytest.mark.parametrize(
    "name", slow_except(sorted(CLASSES.keys() - REFUSED.keys()), "Adam", "RMSprop")
)
@on_both("sockets 3")
def test_every_class_of_torchs_follows_its_twin(mesh, name):
    follows(mesh, CLASSES[name], **OPTIONS.get(name, {}))


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_by_name(name):
    with refused(name, REFUSED[name]):
        optim.from_torch(CLASSES[name])


class Lion(torch.optim.Optimizer):
    """As others write them: it counts in Python, rebinds its state and writes to the gradient."""

    def __init__(self, params, lr=1e-4):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                mean = state.get("mean", torch.ones_like(p))
                p.grad.add_(p, alpha=0.1)
                move = mean.lerp(p.grad, 0.1).sign() * group["lr"] / state["count"]
                p.data = p.data - self.adjusted(move, group, state)
                state["mean"] = mean.lerp(p.grad, 0.3)

    def adjusted(self, move, group, state):
        return move


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Lion, {}),
        (torch.optim.SGD, {"foreach": True, "momentum": 0.9, "nesterov": True}),
        slow(torch.optim.AdamW, {"fused": True}),
    ],
)
@on("2x2")
def test_other_classes_and_kernels_follow_too(mesh, cls, options):
    follows(mesh, cls, 3, **options)


class BySize(Lion):
    """Treats large matrices apart, and makes tensors from sizes."""

    def adjusted(self, move, group, state):
        ones = torch.ones(*move.shape, dtype=move.dtype) + move.new_zeros(move.size())
        return move * ones * (0.1 if move.numel() >= 4096 and len(move) > 40 else 1)


class Remembering(Lion):
    def adjusted(self, move, group, state):
        return move * state.setdefault("factor", 0.1 if move.numel() >= 4096 else 1.0)


@on(2)
def test_a_branch_on_size_sees_the_full_tensor(mesh):
    w = torch.linspace(-1, 1, 4096).view(64, 64)
    plain = w.clone().requires_grad_()
    plain.grad = w.clone()
    BySize([plain], lr=1.0).step()
    p = fshard.shard(w, mesh)
    for mode in (lambda f: f, fshard.jit):
        ours = optim.from_torch(BySize, lr=1.0)
        close(mode(ours.step)(p, p, ours.init(p))[0], plain.detach())
    with refused("Remembering", "factor"):
        ours = optim.from_torch(Remembering)
        ours.step(p, p, ours.init(p))


@pytest.mark.parametrize(
    ("adjusted", "cause"),
    [
        (lambda move, group, state: move / move.norm(), "vector_norm"),
        (lambda move, group, state: move / len(move), "shape"),
        (lambda move, group, state: move + torch.randn_like(move), "randn_like"),
        (lambda move, group, state: group.update(k=group.get("k", 0) + 1) or move, "k outside"),
        (lambda move, group, state: state.update(past=[move]) or move, "'past' is neither"),
    ],
)
def test_a_class_that_would_be_wrong_on_shards_is_refused(adjusted, cause):
    with refused("Odd", cause):
        optim.from_torch(type("Odd", (Lion,), {"adjusted": staticmethod(adjusted)}))


def test_a_class_that_first_takes_a_norm_late_in_training_is_refused_then():
    class Late(Lion):
        def adjusted(self, move, group, state):
            return move / move.norm() if state["count"] > 5 else move

    late, w = optim.from_torch(Late), torch.ones(3)
    step, moments = fshard.jit(late.step), late.init(w)
    for _ in range(5):
        w, moments = step(w, w, moments)
    with refused("Late", "vector_norm"):
        step(w, w, moments)


@pytest.mark.slow
@on_both("2x2")
def test_it_resumes_in_another_layout_from_the_host_and_skips_an_overflow(mesh, tmp_path):
    ours = optim.loss_scaled(optim.from_torch(torch.optim.NAdam, lr=rate), init_scale=1.0)
    rule = random_rule(1, mesh)

    def step(params, moments, grads, rule):
        grads = optree.tree_map(lambda x: x * moments["scale"].item(), grads)
        return fshard.jit(ours.step)(params, fshard.shard(grads, mesh, rule=rule), moments)

    params = fshard.shard(tree_of(0), mesh, rule=rule)
    overflow = optree.tree_map(lambda x: x / 0, tree_of(0))
    state = step(params, ours.init(params), overflow, rule)
    fshard.save(tmp_path, step(*state, tree_of(20), rule))
    params = fshard.shard(tree_of(1), mesh)
    params, moments = fshard.load(tmp_path, (params, ours.init(params)))
    params, moments = step(params, fshard.to_host(moments), tree_of(40), None)
    close(params, twin(torch.optim.NAdam, 2))
    assert moments["skipped"] == 1


def test_mistakes_are_named():
    w, rprop = torch.ones(2), optim.from_torch(torch.optim.Rprop)
    moments = rprop.init(w)
    with refused("subclass", "not a SGD"):
        optim.from_torch(torch.optim.SGD([w]))
    with refused("Adam", "unexpected keyword argument 'momentum'"):
        optim.from_torch(torch.optim.Adam, momentum=0.9)
    with refused("third argument"):
        rprop.step(w, w, optim.adamw().init(w))
    with refused("Rprop", "differentiated"):
        fshard.grad(lambda g: rprop.step(w, g, moments)[0].sum())(w)
    with refused("before the step"):
        fshard.jit(rprop.init)(w)
