"""Narrow moments, other norms, and the recipes of docs/optimizers.md: LAMB and schedulers."""

import math

import optree
import pytest
import torch
import transformers

import fshard
from fshard import optim

from support.oracle import (
    F64,
    MODES,
    autograd,
    close,
    counted,
    mlp,
    mlp_loss,
    planned,
    randn,
    refused,
)
from support.pool import on, on_both, slow
from support.samples import random_rule, random_tree
from support.training import ROOT, python_blocks

BF16 = torch.bfloat16


def tree_of(seed):
    return optree.tree_map(lambda x: x - 2, random_tree(seed, [F64]))


@pytest.mark.slow
@on_both("sockets 3", "2x2")
def test_the_pages_lamb_follows_the_formula_on_full_tensors(mesh):
    scope = {"mesh": mesh}
    blocks = python_blocks(ROOT / "docs" / "optimizers.md")
    exec(blocks[0] + next(block for block in blocks if "def lamb" in block), scope)
    lamb, expected = scope["lamb"](0.1), tree_of(0)
    for name, w in expected.items():
        m = v = 0
        for t in (1, 2):
            g = tree_of(20 * t)[name]
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.01 * w
            expected[name] = w = w - 0.1 * w.norm() / u.norm() * u
    for mode in MODES:
        params, step = fshard.shard(tree_of(0), mesh), mode(lamb.step)
        moments = lamb.init(params)
        for t in (1, 2):
            params, moments = step(params, fshard.shard(tree_of(20 * t), mesh), moments)
        close(params, expected)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: transformers.get_scheduler("cosine", optimizer, 2, 5),
    ],
)
def test_a_schedulers_rate_reaches_one_recording_through_a_tensor(schedule):
    w, rate = randn(3, seed=0), torch.zeros((), dtype=F64)
    theirs = w.clone().requires_grad_()
    twin, ours = torch.optim.AdamW([theirs], 0.1), optim.adamw(rate)
    scheduler, moments, (step, recordings) = schedule(twin), ours.init(w), counted(ours.step)
    for i in range(5):
        rate.fill_(scheduler.get_last_lr()[0])
        theirs.grad = randn(3, seed=1 + i)
        w, moments = step(w, theirs.grad, moments)
        twin.step()
        scheduler.step()
    close(w, theirs.detach())
    assert len(recordings) == 1


@pytest.mark.parametrize("order", [1, 3.5, math.inf])
@on_both("sockets 3", slow("2x2"))
def test_clipping_by_another_norm_follows_torch_and_has_its_gradient(mesh, order):
    def norm_of(tree):
        return torch.cat([x.reshape(-1) for x in tree.values()]).norm(order)

    def clip(grads):
        return optim.clip_by_global_norm(grads, 0.5, norm_type=order)

    leaves = {name: x.clone().requires_grad_() for name, x in tree_of(0).items()}
    for name, x in tree_of(0).items():
        leaves[name].grad = x.clone()
    norm = torch.nn.utils.clip_grad_norm_([x for x in leaves.values() if x.numel()], 0.5, order)
    rule = random_rule(2, mesh)
    grads = fshard.shard(tree_of(0), mesh, rule=rule)
    for mode in MODES:
        close(mode(clip)(grads), ({name: x.grad for name, x in leaves.items()}, norm))
    close(clip(fshard.to_host(grads))[1], norm)
    distinct = {name: x * (1 + i / 99) for i, (name, x) in enumerate(tree_of(0).items())}
    gradient = fshard.grad(lambda tree: clip(tree)[1])(fshard.shard(distinct, mesh, rule=rule))
    close(gradient, autograd(norm_of, distinct)[1])
    distinct["t3"][-1, 0] = math.nan
    assert clip(fshard.shard(distinct, mesh))[1].isnan()


def test_a_bfloat16_average_decays_by_a_thousandth_as_a_float32_one_does():
    w, narrow = torch.zeros(64), optim.adamw(state_dtype=BF16)
    moments = narrow.init(w)
    start = moments["exp_avg_sq"] = torch.linspace(1, 2, 64).to(BF16)
    assert torch.equal((start.float() * 0.999).to(BF16), start)
    for _ in range(700):
        _, moments = narrow.step(w, w, moments)
    assert moments["exp_avg_sq"].dtype == BF16
    ratios = moments["exp_avg_sq"].float() / (start.float() * 0.999**700)
    assert (ratios - 1).abs().max() < 0.03


NARROW = {
    "adamw": (optim.adamw, torch.optim.AdamW, {"amsgrad": True}),
    "sgd": (optim.sgd, torch.optim.SGD, {"momentum": 0.9}),
    "muon": (optim.muon, torch.optim.Muon, {}),
}


@pytest.mark.parametrize("name", NARROW)
@on_both("2x2")
def test_bfloat16_moments_stay_near_torchs_and_are_the_same_however_they_are_run(mesh, name):
    def drawn(seed):
        return {"w": randn(5, 4, seed=seed, dtype=torch.float32)}

    def trained(step, place):
        params = place(drawn(0))
        moments = ours.init(params)
        for i in range(1, 5):
            params, moments = step(params, place(drawn(i)), moments)
        return fshard.gather((params, moments))

    def differentiated(params, *rest):
        return torch.func.vjp(lambda p: ours.step(p, *rest), params)[0]

    make, twin, options = NARROW[name]
    ours, w = make(0.1, state_dtype=BF16, **options), drawn(0)["w"].cpu().requires_grad_()
    theirs = twin([w], 0.1, **options)
    for i in range(1, 5):
        w.grad = drawn(i)["w"].cpu()
        theirs.step()
    params, moments = alone = trained(ours.step, dict)
    assert {tree["w"].dtype for key, tree in moments.items() if key != "step"} == {BF16}
    assert (params["w"].cpu() - w).norm() < 0.03 * (drawn(0)["w"].cpu() - w).norm()
    for step in (fshard.jit(ours.step, donate=(0, 2)), differentiated):
        close(trained(step, lambda tree: fshard.shard(tree, mesh)), alone, 1e-6)


def test_bfloat16_moments_lower_a_plans_peak_by_what_they_save():
    def peak(adamw):
        def step(params, moments, x):
            return adamw.step(params, fshard.grad(fshard.fsdp(mlp_loss))(params, x), moments)

        return (
            fshard.jit(step, donate=(0, 1), schedule=small)
            .plan(params, adamw.init(params), x)
            .peak_bytes
        )

    params, x = planned(mlp(6, 8, dtype=torch.float32)), torch.ones(1, 8)
    small = fshard.Schedule(bucket_bytes=1)
    held = sum(w.local.nbytes for w in fshard.sharding.pytree.leaves(params))
    number = 4  # The first plan holds the step's number in float32 too.
    assert peak(optim.adamw()) - peak(optim.adamw(state_dtype=BF16)) == held + number


def test_pieces_and_strides_do_not_change_a_narrow_update(monkeypatch):
    w, adamw = randn(5, 3, seed=0, dtype=torch.float32).T, optim.adamw(state_dtype=BF16)
    expected = adamw.step(w.contiguous(), w.contiguous(), adamw.init(w.contiguous()))
    monkeypatch.setattr("fshard.optim.narrow_state._PIECE", 4)
    for step in (adamw.step, fshard.jit(adamw.step, donate=(0, 2))):
        close(step(w.clone(), w, adamw.init(w)), expected, 1e-6)


@on(2)
def test_wide_moments_for_bfloat16_parameters_and_a_nan_that_stays(mesh):
    w = fshard.shard(torch.ones(3, dtype=BF16), mesh)
    wide = optim.adamw(0.25, weight_decay=0, state_dtype=torch.float32)
    new, moments = fshard.jit(wide.step)(w, w, wide.init(w))
    close((new, moments["exp_avg"]), (torch.full((3,), 0.75, dtype=BF16), torch.full((3,), 0.1)))

    odd = torch.tensor([2**31 - 1, -1, 0x7F800000], dtype=torch.int32).view(torch.float32)
    narrow = optim.sgd(0.1, momentum=0.9, state_dtype=BF16)
    kept = narrow.step(torch.ones(3), odd, narrow.init(odd))[1]["momentum_buffer"]
    assert kept[:2].isnan().all() and kept[2] == math.inf


def test_bad_settings_are_named():
    w = torch.ones(2)
    with refused("state_dtype is torch.float16", "underflow"):
        optim.adamw(state_dtype=torch.float16)
    with refused("exp_avg", "float32", "state_dtype is torch.bfloat16"):
        optim.adamw(state_dtype=BF16).step(w, w, optim.adamw().init(w))
    with refused("complex"):
        optim.adamw(state_dtype=BF16).init(w.cfloat())
    with refused("norm_type is 0"):
        optim.clip_by_global_norm(w, 1, norm_type=0)
