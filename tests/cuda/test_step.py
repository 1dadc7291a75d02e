"""What a whole step asks of the device."""

import gc

import pytest
import torch
import torch.nn.functional as F

import fshard

from support import flash_cases
from support.null_device import log
from support.null_device.traffic import Traffic
from support.oracle import refused

WIDTH, ROWS, LAYERS = 1024, 4096, 4


def block(w, x):
    wide = x.float()
    y = w["norm"] * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
    return x + F.linear(F.silu(F.linear(y, w["gate"])) * F.linear(y, w["up"]), w["down"])


def loss(params, x, block=block):
    for w in params:
        x = block(w, x)
    return x.sum()


def inputs(mesh):
    shapes = {"norm": (WIDTH,), "down": (WIDTH, 4 * WIDTH)}
    shapes |= dict.fromkeys(("gate", "up"), (4 * WIDTH, WIDTH))
    with mesh.device:
        params = [
            {name: torch.empty(shape) for name, shape in shapes.items()} for _ in range(LAYERS)
        ]
        return fshard.shard(params, mesh), torch.empty(ROWS, WIDTH, dtype=torch.bfloat16)


def measured(mesh, compile, clip=False, memory=None):
    """The plan, and the log, the traffic and the peak of its third run."""
    adamw = fshard.optim.adamw(lambda step: 1e-3 / (1 + step))

    def train(params, moments, x):
        grads = fshard.grad(fshard.fsdp(fshard.cast(loss, torch.bfloat16)))(params, x)
        grads = fshard.optim.clip_by_global_norm(grads, 1.0)[0] if clip else grads
        return adamw.step(params, grads, moments)

    gc.collect()
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS keeps a workspace.
    others, (params, x) = torch.cuda.memory_allocated(), inputs(mesh)
    schedule = fshard.Schedule(memory=memory)
    step = fshard.jit(train, donate=(0, 1), compile=compile, schedule=schedule)
    state = step(*step(params, adamw.init(params), x), x)
    torch.cuda.reset_peak_memory_stats()
    with log.logged() as calls, Traffic() as traffic:
        state = step(*state, x)
    peak = torch.cuda.max_memory_allocated() - others
    return step.plan(*state, x), calls, traffic.by_kernel.total(), peak


@pytest.mark.parametrize("clip", [False, True])
def test_a_planned_step_never_waits_and_holds_what_its_plan_says(mesh, clip):
    plan, calls, _, peak = measured(mesh, compile=False, clip=clip)
    assert calls.names("wait") == []
    assert peak == pytest.approx(plan.peak_bytes, rel=0.02)


@pytest.mark.parametrize("share", [1, 1.2, 1.5])
def test_a_compiled_step_stays_within_its_budget(mesh, share):
    with refused("least that fits") as error:
        measured(mesh, compile=True, memory=0)
    budget = int(share * error.value.least)
    del error  # Its traceback holds that step's arguments.
    _, calls, _, peak = measured(mesh, compile=True, memory=budget)
    assert peak <= 1.01 * budget  # Blocks are rounded up.
    assert any("triton" in name for name in calls.names("launch"))


def test_the_optimizer_takes_a_bucket_in_one_launch(mesh):
    plan, calls, *_ = measured(mesh, compile=False)
    updates = [name for name in calls.names("launch") if "adamw" in name]
    assert (
        0 < len(updates) <= sum(c.kind == "reduce_scatter" for c in plan.collectives) < 4 * LAYERS
    )


def test_a_compiled_step_saves_no_cheap_intermediate(mesh):
    (*_, plain_bytes, plain_peak), (_, calls, nbytes, peak) = (measured(mesh, x) for x in (0, 1))
    # Of all layers but the one in backward: silu, and two copies of the norm's input for one.
    unsaved = (LAYERS - 1) * ROWS * WIDTH * (4 * 2 + 4 + 2 - 2)
    assert peak <= plain_peak - 0.99 * unsaved and nbytes < 0.5 * plain_bytes
    assert any(name.startswith("triton") for name in calls.names("launch"))
    assert calls.names("wait") == []


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("grad", [fshard.grad, torch.func.grad])
def test_remat_without_jit_waits_once_a_gradient(mesh, grad, lazy):
    params, x = inputs(mesh)
    narrow = fshard.cast(lambda params, x: loss(params, x, fshard.remat(block)), torch.bfloat16)
    gradient = grad(fshard.fsdp(narrow, lazy=lazy))
    gradient(params, x)
    with log.logged() as calls:
        gradient(params, x)
    assert len(calls.names("wait")) == 1


@pytest.mark.filterwarnings("ignore")
def test_flash_attention_takes_what_the_simulators_does():
    assert flash_cases.wrong_cases() == []
