from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fshard
from fshard import optim

from support.pool import on_both, slow

SHAPES = {"embed": (7, 4), "hidden": (7, 5), "bias": (5,), "scale": ()}
LABELS = {"net.embed": "decay", "net.hidden": "muon"}


def draw():
    return {"net": {name: torch.randn(size, dtype=torch.float64) for name, size in SHAPES.items()}}


def by_path():
    optimizers = {
        "muon": optim.muon(0.02),
        "decay": optim.adamw(0.01, weight_decay=0.5),
        "none": optim.adamw(0.01, weight_decay=0),
        "unused": optim.sgd(1.0),
    }
    return optim.partition(optimizers, lambda path, x: LABELS.get(path, "none"))


@pytest.mark.parametrize("jit", [False, True])
@on_both("sockets 3", slow("2x2"))
def test_groups_follow_torchs_optimizers_and_parameter_groups(mesh, jit):
    start = draw()
    theirs = {name: x.clone().requires_grad_() for name, x in start["net"].items()}
    groups = [
        {"params": [theirs["embed"]], "weight_decay": 0.5},
        {"params": [theirs["bias"], theirs["scale"]], "weight_decay": 0},
    ]
    twins = torch.optim.Muon([theirs["hidden"]], 0.02), torch.optim.AdamW(groups, 0.01)
    optimizer, params = by_path(), fshard.shard(start, mesh)
    moments = optimizer.init(params)
    step = fshard.jit(optimizer.step, donate=(0, 2)) if jit else optimizer.step
    for _ in range(3):
        grads = draw()
        for name, x in theirs.items():
            x.grad = grads["net"][name].clone()
        for twin in twins:
            twin.step()
        params, moments = step(params, fshard.shard(grads, mesh), moments)
    assert_close(fshard.gather(params)["net"], theirs, rtol=1e-10, atol=1e-10, check_device=False)
    assert moments["step"] == 3
    assert set(moments["groups"]["none"]["exp_avg"]) == {"net.bias", "net.scale"}


@on_both(2)
def test_loss_scaling_skips_a_step_in_every_group(mesh):
    optimizer, start, grads = optim.loss_scaled(by_path()), draw(), draw()
    grads["net"]["bias"][0] = torch.inf
    params = fshard.shard(start, mesh)
    params, moments = optimizer.step(params, fshard.shard(grads, mesh), optimizer.init(params))
    assert_close(fshard.gather(params), start, rtol=0, atol=0, check_device=False)
    assert moments["skipped"] == 1
    assert moments["inner"]["step"] == moments["inner"]["groups"]["muon"]["step"] == 0


def test_mistakes_are_named():
    params, sgd = draw(), optim.sgd(0.1)
    with pytest.raises(fshard.FshardError, match=r"\"net.bias\" is 'b'\. Return one of 'a'"):
        optim.partition({"a": sgd}, lambda path, x: "b").init(params)
    with pytest.raises(fshard.FshardError, match="a dict of optimizers"):
        optim.partition({"a": optim.sgd}, lambda path, x: "a")
    with pytest.raises(fshard.FshardError, match="own init"):
        by_path().step(params, params, sgd.init(params))
    with pytest.raises(fshard.FshardError, match=r'lacks "net\.bias"'):
        by_path().step(params, {"net": {}}, by_path().init(params))
    with pytest.raises(fshard.FshardError, match=r'Two leaves have the path "net\.bias"'):
        by_path().init({**params, Path("net.bias"): torch.ones(1)})
