"""Offloaded activations, against torch's CUDA allocators."""

import gc
import json

import pytest
import torch
import torch.nn.functional as F

import fshard

from support.budgets import least, within
from support.null_device import log

WIDTH, ROWS, LAYERS = 1024, 30_000, 12
TENSOR = ROWS * WIDTH * 2


def loss(params, x):
    for w in params:
        y = F.rms_norm(x, (WIDTH,))
        x = x + F.linear(F.silu(F.linear(y, w["gate"])) * F.linear(y, w["up"]), w["down"])
    return x.sum()


@pytest.mark.parametrize("tensors", [6, 100])
def test_both_limits_hold_and_later_steps_neither_pin_nor_wait(mesh, tensors):
    shapes = {"down": (WIDTH, 2 * WIDTH)} | dict.fromkeys(("gate", "up"), (2 * WIDTH, WIDTH))
    gc.collect()
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS keeps a workspace.
    others = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with mesh.device:
        layers = [{name: torch.empty(x) for name, x in shapes.items()} for _ in range(LAYERS)]
        args = fshard.shard(layers, mesh), torch.empty(ROWS, WIDTH, dtype=torch.bfloat16)
    del layers
    gradient = fshard.grad(fshard.fsdp(fshard.cast(loss, torch.bfloat16)))
    schedule, host_memory = fshard.Schedule(prefetch=2, keep_bytes=0), tensors * TENSOR
    budget = least(gradient, *args, schedule=schedule, host_memory=host_memory)
    assert budget < least(gradient, *args, schedule=schedule) - 4 * TENSOR
    step = within(gradient, budget, schedule, host_memory)
    plan = step.plan(*args)

    pinned = log.pinned_bytes.value
    step(*args)
    torch.cuda.reset_peak_memory_stats()
    with log.logged() as calls:
        for _ in range(3):
            step(*args)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - others
    assert peak <= budget and peak == pytest.approx(plan.peak_bytes, rel=0.02)
    assert torch.cuda.max_memory_allocated() - others <= 1.01 * budget  # Blocks are rounded up.
    host_bytes = json.loads(plan.to_json())["budget"]["host_bytes"]
    assert 0 < log.pinned_bytes.value - pinned <= host_bytes <= host_memory
    assert calls.names("pin") == calls.names("wait") == []
    for name, kind in (("download", "offload"), ("upload", "reload")):
        planned = sum(copy.nbytes for copy in plan.transfers if copy.kind == kind)
        assert sum(call.nbytes for call in calls if call.name == name) == 3 * planned
