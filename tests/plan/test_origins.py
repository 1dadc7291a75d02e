"""Profiles and plans name the module and the line that an operation came from."""

import json
import os
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fshard

from support.oracle import refused
from support.pool import on_both


class Sine(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).sin()


class Net(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layers, self.head = nn.ModuleList([Sine(), Sine()]), nn.Tanh()
        self.wrap = wrap

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.wrap else layer(x)
        return self.head(x).sum()


def gradient(mesh, how):
    net = Net(how == "checkpoint")
    apply, params, _, _ = fshard.from_module(net, remat=Sine if how == "remat" else ())
    loss = fshard.fsdp(lambda p, x: apply(p, {}, x)[0])
    f = fshard.accumulate(loss, 2) if how == "accumulate" else fshard.grad(loss)
    return fshard.jit(f), fshard.shard(params, mesh), torch.ones(2, 4, device=mesh.device)


def enclosing(event):
    while event := event.cpu_parent:
        yield event.name


@pytest.mark.parametrize("how", ["plain", "remat", "checkpoint", "accumulate"])
@on_both(1)
def test_a_profile_shows_the_module_of_each_operation_in_forward_and_backward(mesh, how):
    step, *args = gradient(mesh, how)
    step(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(*args)

    def modules(operator):
        events = (e for e in profile.events() if e.name == f"aten::{operator}")
        found = ([name for name in enclosing(e) if name.startswith("Net")] for e in events)
        return list(dict.fromkeys(map(tuple, found)))

    layers = [(f"Net.layers.{i}", "Net.layers", "Net") for i in range(2)]
    backward = [tuple(f"{name} (backward)" for name in names) for names in reversed(layers)]
    assert modules("sin")[:2] == layers and modules("cos") == backward
    assert modules("tanh_backward") == [("Net.head (backward)", "Net (backward)")]
    assert {names[0] for names in modules("mm")} == {
        f"Net.layers.{i}.linear (backward)" for i in range(2)
    }


def test_a_gather_in_backward_has_the_line_of_its_layer():
    net = nn.Sequential(Sine(), Sine(), Sine())
    apply, params, _, _ = fshard.from_module(net)
    loss = fshard.grad(fshard.fsdp(lambda p, x: apply(p, {}, x)[0].sum()))
    params = fshard.shard(params, fshard.abstract_mesh({"shard": 2}))
    plan = fshard.jit(loss, schedule=fshard.Schedule(bucket_bytes=0)).plan(params, torch.ones(2, 4))
    lines = {c.line for c in plan.collectives if c.kind == "all_gather" and c.backward}
    assert lines == {f"{__file__}:{Sine.forward.__code__.co_firstlineno + 1}"}


def sorted_products(w, x):
    wide = x @ w
    order = wide.sort(dim=0).values
    return (order * order).sum()


def line(f, number):
    return f"{__file__}:{f.__code__.co_firstlineno + number}"


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_plan_lists_what_it_holds_at_its_peak(microbatches, device):
    w = fshard.shard(torch.ones(2, 1000), fshard.abstract_mesh({"shard": 2}, device=device))
    loss = fshard.fsdp(sorted_products)
    f = fshard.accumulate(loss, 2) if microbatches == 2 else fshard.grad(loss)
    plan = fshard.jit(f).plan(w, torch.ones(300 * microbatches, 2))
    figures = json.loads(plan.to_json())
    entries = figures["largest"]
    assert {key: entries[0][key] for key in ("dtype", "shape", "operation", "line", "nbytes")} == {
        "dtype": "int64",
        "shape": [300, 1000],
        "operation": "sort",
        "line": line(sorted_products, 2),
        "nbytes": 300 * 1000 * 8,
    }
    # The few large ones are nearly all that the plan's own count of memory has.
    held = figures["peak_bytes"] - figures["peak_by_kind"]["arguments"]
    assert 0.99 * held < sum(entry["nbytes"] for entry in entries) <= held
    assert f"int64 (300, 1000)  sort at {os.path.basename(line(sorted_products, 2))}" in re.sub(
        " {2,}", "  ", str(plan)
    )
    assert str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_a_budget_that_nothing_fits_lists_the_largest_tensors():
    step = fshard.jit(fshard.grad(sorted_products), schedule=fshard.Schedule(memory=2**20))
    with refused("largest at the peak", "int64 \\(300, 1000\\)", "sort at test_origins.py"):
        step.plan(torch.ones(2, 1000), torch.ones(300, 2))


def test_a_plan_says_why_its_logits_were_not_tiled():
    def loss(w, x):
        return (x @ w).cumsum(0).logsumexp(-1).sum()

    plan = fshard.jit(fshard.grad(loss)).plan(torch.ones(8, 8192), torch.ones(4096, 8))
    assert re.search(rf"not tiled: cumsum at \S*{os.path.basename(line(loss, 1))}", str(plan))
