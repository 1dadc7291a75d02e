"""`Schedule(memory=...)`: the step stays within it, and gives the same results."""

import json
import math
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import fshard
from fshard.cli import llama
from fshard.plan.budget.fit import fit
from fshard.plan.ir.equivalence import verify_rewrite
from fshard.plan.passes import pipeline
from fshard.plan.passes.tiling import tile_rows
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments

from support import allocator
from support.budgets import BUCKET, chosen, least, within
from support.oracle import (
    autograd,
    batches,
    close,
    counted,
    mlp,
    mlp_loss,
    over,
    planned,
    randn,
    refused,
)
from support.pool import on, on_both, slow


def anywhere(mesh, number):
    return fshard.pmax(number, mesh).item()


def budgets(f, *args, count, **options):
    most = chosen(within(f, math.inf, **options), *args)["needs"]
    return [int(x) for x in np.linspace(least(f, *args, **options), most, count)]


def decoder(mesh, length=48, dropout=0.0):
    config = llama.Config(vocabulary=512, width=32, layers=2, heads=2, dropout=dropout)
    torch.manual_seed(0)
    params = fshard.tree.map(lambda x: torch.randn(x.shape) / 4, llama.shapes(config))
    torch.manual_seed(1 + mesh.rank)
    tokens = torch.randint(512, (2, length)).to(mesh.device)
    return lambda p, x: llama.loss(config, p, x, x.roll(-1, -1)), params, tokens


def of_module(module, mesh, loss, x):
    apply, params, _, buffers = fshard.from_module(module.train())
    buffers = {name: b.to(mesh.device) for name, b in buffers.items()}
    return (
        lambda p, x: loss(lambda *a, **k: apply(p, buffers, *a, **k)[0], x),
        params,
        x.to(mesh.device),
    )


def gpt2(mesh):
    """With dropout, biases, a tied head, and a mask that depends on the call."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=512, n_embd=32, n_layer=3, n_head=2, attn_pdrop=0)
    module = transformers.GPT2LMHeadModel(config)

    def loss(model, x):
        return model(
            input_ids=x, labels=x, attention_mask=x >= 40 * mesh.rank, use_cache=False
        ).loss

    return of_module(module, mesh, loss, torch.randint(512, (2, 48)))


def convolutions(mesh):
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)) for _ in range(8)]
    module = nn.Sequential(*(layer for block in blocks for layer in block))
    return of_module(
        module, mesh, lambda model, x: model(x).square().mean(), torch.randn(4, 8, 16, 16)
    )


def check_budgets(mesh, build, count):
    loss, params, x = build(mesh)
    gradient, params = fshard.value_and_grad(fshard.fsdp(loss)), fshard.shard(params, mesh)
    torch.manual_seed(5)
    expected, after = fshard.gather(gradient(params, x)), torch.rand(1, device=mesh.device)
    choices = []
    for budget in budgets(gradient, params, x, count=count):
        budget = anywhere(mesh, budget)
        step = within(gradient, budget)
        choices.append(chosen(step, params, x))
        step(params, x)
        torch.manual_seed(5)
        result, measured = allocator.peak(step, params, x)
        assert measured <= budget and step.plan(params, x).peak_bytes <= budget
        close(result, fshard.tree.map(torch.Tensor.cpu, expected), 1e-5)
        assert torch.rand(1, device=mesh.device) == after
    seconds = [choice["seconds"] for choice in choices]
    assert seconds == sorted(seconds, reverse=True) and seconds[0] > seconds[-1]
    assert choices[0]["recomputed"] and not choices[-1]["recomputed"]


@pytest.mark.slow
@on(2)
def test_the_allocator_stays_within_each_budget(mesh):
    check_budgets(mesh, lambda mesh: decoder(mesh, dropout=0.1), 2)


@pytest.mark.long
@pytest.mark.parametrize("model", ["decoder", "gpt2", "convolutions"])
@on(3, "sim 2")
def test_ten_budgets(mesh, model):
    check_budgets(mesh, globals()[model], 10)


def wide_mlp(mesh, rows):
    params = mlp(depth=8, width=48)
    xs = [batches(mesh, count, 48)[rank] for rank, count in enumerate(rows)]
    return fshard.shard(params, mesh), xs[mesh.rank], autograd(over(mlp_loss, xs), params)


GRADIENT = fshard.value_and_grad(fshard.fsdp(mlp_loss))


@pytest.mark.slow
@on_both(2)
def test_ranks_whose_batches_differ_settle_on_one_plan(mesh):
    params, x, _ = wide_mlp(mesh, (400, 2))
    budget = anywhere(mesh, least(GRADIENT, params, x))
    step = within(GRADIENT, budget)
    assert len(set(fshard.all_gather(len(step.plan(params, x).collectives), mesh).tolist())) == 2
    for rows in ((400, 2), (400, 2), (2, 2), (2, 400), (400, 2)):
        params, x, expected = wide_mlp(mesh, rows)
        result, measured = allocator.peak(step, params, x)
        close(result, expected)
        assert measured <= budget


@pytest.mark.slow
@on(2)
def test_a_rank_whose_batch_does_not_fit_stops_all(mesh):
    params, x, _ = wide_mlp(mesh, (2, 400))
    step = within(GRADIENT, anywhere(mesh, least(GRADIENT, params, x)) - 1)
    with refused("least that fits"):
        step(params, x)
    params, x, expected = wide_mlp(mesh, (2, 2))
    close(step(params, x), expected)


@pytest.mark.slow
@on(2)
def test_a_larger_dynamic_size_is_planned_again(mesh):
    budget = anywhere(mesh, least(GRADIENT, *wide_mlp(mesh, (400, 400))[:2])) + 4096
    schedule = fshard.Schedule(memory=budget, bucket_bytes=BUCKET)
    step, recordings = counted(GRADIENT, schedule=schedule, dynamic=lambda *_: [0])
    for rows in ((20, 9), (10, 400), (400, 7), (30, 399), (400, 400)):
        params, x, expected = wide_mlp(mesh, rows)
        result, measured = allocator.peak(step, params, x)
        close(result, expected)
        assert measured <= budget
    assert len(recordings) == 2


@pytest.mark.slow
@on_both(2)
def test_microbatches_and_offload(mesh):
    params, x, expected = wide_mlp(mesh, (800, 800))
    loss = fshard.fsdp(mlp_loss)
    for f, given in (
        (fshard.accumulate(loss, 2), params),
        (fshard.accumulate(loss, 2, reduce="once"), params),
        (fshard.value_and_grad(fshard.offload(loss)), fshard.to_host(params)),
    ):
        step = within(f, budget := anywhere(mesh, least(f, given, x)))
        close(step(given, x), expected)
        assert chosen(step, given, x)["recomputed"]
        assert budget < chosen(within(f, math.inf), given, x)["needs"]


@on(1)
def test_second_derivatives_and_updates_in_place(mesh):
    sgd = fshard.optim.sgd(0.1)

    def step(params, state, x):
        def adapted(params):
            grads = torch.func.grad(mlp_loss)(params, x)
            return mlp_loss(fshard.tree.map(lambda p, g: p - g, params, grads), x)

        return sgd.step(params, fshard.grad(adapted)(params), state)[0]

    params, (x,) = mlp(depth=6, width=16), batches(mesh, 200, 16)
    expected, state = step(params, sgd.init(params), x), sgd.init(params)
    tight = within(step, least(step, params, state, x, donate=0), donate=0)
    assert chosen(tight, params, state, x)["recomputed"]
    close(tight(params, state, x), expected)


def wide_blocks(params, x):
    for up, down in params:
        x = x + (x @ up).sin().square() @ down.T
    return x.square().mean()


@pytest.mark.parametrize(("microbatches", "compile"), [(1, False), slow(2, False), slow(2, True)])
@on_both(2)
def test_blocks_run_in_tiles_where_that_alone_fits(mesh, microbatches, compile):
    """The second rank has too few rows to tile."""
    weights = [[randn(8, 256, seed=2 * i + j) / 8 for j in range(2)] for i in range(4)]
    xs = [batches(mesh, rows, 8)[rank] for rank, rows in enumerate((400 * microbatches, 12))]
    params, x = fshard.shard(weights, mesh), xs[mesh.rank]
    gradient = fshard.accumulate(fshard.fsdp(wide_blocks), microbatches)
    options = {"schedule": fshard.Schedule(prefetch=2, keep_bytes=0), "host_memory": math.inf}
    options["compile"] = compile
    with mock.patch.multiple(tile_rows, _CPU_ROWS=64, _GPU_ROWS=64, _LEAST_BYTES=0):
        budget = anywhere(mesh, least(gradient, params, x, **options))
        step = within(gradient, budget, **options)
        if compile:  # The first call also runs the compiler.
            step(params, x)
        result, measured = allocator.peak(step, params, x)
    close(result, autograd(over(wide_blocks, xs), weights))
    assert measured <= budget < 400 * 256 * 8, "less than one hidden layer takes"
    assert ("MLPs and norms run in tiles" in str(step.plan(params, x))) == (mesh.rank == 0)


def test_tiles_are_priced_by_their_own_rows():
    def seconds(rows):
        mesh = fshard.abstract_mesh({"shard": 1}, device="meta")
        weights = [[torch.empty(8, 2048, device="meta") for _ in range(2)] for _ in range(2)]
        args = fshard.shard(weights, mesh), torch.empty(rows, 8, device="meta")
        schedule = fshard.Schedule(prefetch=2, keep_bytes=0)
        step = within(fshard.grad(fshard.fsdp(wide_blocks)), 2**30, schedule)
        assert "run in tiles" in str(step.plan(*args))
        return chosen(step, *args)["seconds"]

    assert seconds(2**21) / seconds(2**19) == pytest.approx(4, rel=0.02)


def test_recomputation_faces_the_check_of_a_users_pass():
    arguments = Arguments((planned(mlp(depth=9)), torch.ones(99, 5)), {})
    program = record(GRADIENT, arguments, arguments.worlds()).program
    placed = pipeline.run(
        pipeline.PASSES[:-1], program, fshard.Schedule(prefetch=8, bucket_bytes=0)
    )
    smallest = fit(placed, 0)
    assert "addmm" in smallest.recomputed
    verify_rewrite(placed, smallest.program)


@pytest.mark.slow
def test_the_cheapest_goes_first_and_the_plan_says_what_was_chosen():
    loss, params, x = decoder(fshard.abstract_mesh({"shard": 1}), length=128)
    args, gradient = (planned(params), x), fshard.grad(fshard.fsdp(loss))
    low, middle, high = budgets(gradient, *args, count=3)
    assert "mm" in chosen(within(gradient, low), *args)["recomputed"]
    plan = within(gradient, (middle + high) // 2).plan(*args)
    assert "mm" not in json.loads(plan.to_json())["budget"]["recomputed"]
    assert re.search(r"prefetches \d, and keeps .*\n  recomputes \d+ ", str(plan))
    assert str(pickle.loads(pickle.dumps(plan))) == str(plan)
    with refused(f"least that fits is memory={low} ") as error:
        within(gradient, low - 1).plan(*args)
    copy = pickle.loads(pickle.dumps(error.value))
    assert (copy.budget, copy.least, str(copy)) == (low - 1, low, str(error.value))
    assert "activations" in copy.cause and "Raise" not in copy.cause


@pytest.mark.parametrize(("prefetch", "keep_bytes"), [(3, 100), (1, 0), (0, 0)])
def test_what_the_user_sets_stays(prefetch, keep_bytes):
    schedule = fshard.Schedule(memory=math.inf, prefetch=prefetch, keep_bytes=keep_bytes)
    choice = chosen(fshard.jit(GRADIENT, schedule=schedule), planned(mlp()), torch.ones(2, 5))
    assert (choice["prefetch"], choice["keep_bytes"]) == (prefetch, keep_bytes)


@pytest.mark.parametrize("value", [-1, "8GB", math.nan, True, [1]])
@pytest.mark.parametrize("name", ["memory", "host_memory"])
def test_a_budget_must_be_a_number_of_bytes(name, value):
    with refused(f"'s {name} is", "number of bytes"):
        fshard.Schedule(**{"memory": 1} | {name: value})


def test_host_memory_needs_a_budget():
    with refused("host_memory and no memory"):
        fshard.Schedule(host_memory=2**30)


@pytest.mark.long
@on(2)
def test_a_compiled_step_with_a_chunked_loss_and_a_budget(mesh):
    loss, params, x = decoder(mesh, length=128, dropout=0.1)
    gradient, params = fshard.value_and_grad(fshard.fsdp(loss)), fshard.shard(params, mesh)
    budget = anywhere(mesh, budgets(gradient, params, x, count=3, compile=True)[1])
    step, results = within(gradient, budget, compile=True), []
    for f in (gradient, step):
        torch.manual_seed(mesh.rank)
        results.append(fshard.gather(f(params, x)))
    close(*results, 1e-4)
    assert chosen(step, params, x)["recomputed"]


def check_compiled(mesh, build, count):
    loss, params, x = build(mesh)
    gradient, params = fshard.value_and_grad(fshard.fsdp(loss)), fshard.shard(params, mesh)
    torch.manual_seed(5)
    expected = fshard.gather(gradient(params, x))
    for budget in budgets(gradient, params, x, count=count, compile=True):
        step = within(gradient, budget := anywhere(mesh, budget), compile=True)
        with mock.patch.object(torch, "compile", wraps=torch.compile) as compiling:
            step(params, x)
        torch.manual_seed(5)
        result, measured = allocator.peak(step, params, x)
        assert measured <= budget and compiling.called
        close(result, expected, 1e-4)


@pytest.mark.slow
@on(2)
def test_a_compiled_step_stays_within_the_least_budget(mesh):
    check_compiled(mesh, lambda mesh: decoder(mesh, length=128, dropout=0.1), 1)


@pytest.mark.long
@pytest.mark.parametrize("model", ["decoder", "gpt2", "convolutions"])
@on(2)
def test_four_budgets_of_a_compiled_step(mesh, model):
    check_compiled(mesh, globals()[model], 4)


@pytest.mark.slow
@on_both("2x2")
def test_a_budget_with_a_local_axis(mesh):
    weights = [randn(2, 7, 16, seed=i) / 4 for i in range(6)]

    def loss(weights, x, total=lambda y: y):
        for up, down in weights:
            x = x + total((x @ up.T).sin().tanh() @ down)
        return x.square().mean()

    def split(weights, x):
        return loss(weights, x, lambda y: fshard.psum(y, mesh["replicate"]))

    xs = batches(mesh["shard"], 300, 16)
    params = fshard.shard(weights, mesh, rule=lambda *_: {"replicate": 1, "shard": 2})
    gradient, x = (
        fshard.value_and_grad(fshard.fsdp(split, local="replicate")),
        xs[mesh["shard"].rank],
    )
    step = within(gradient, budget := anywhere(mesh, least(gradient, params, x)))
    result, measured = allocator.peak(step, params, x)
    close(result, autograd(over(loss, xs), weights))
    assert measured <= budget and chosen(step, params, x)["recomputed"]


@pytest.mark.slow
def test_what_remat_of_every_block_needs_is_enough_with_a_large_tied_head():
    config = llama.Config(vocabulary=32768, width=256, layers=4, heads=4)
    shapes = {name: x for name, x in llama.shapes(config).items() if name != "head"}
    args = planned(shapes, 2), torch.empty(1, 1024, dtype=torch.int64, device="meta")

    def loss(p, x, remat=False):
        return llama.loss(config, p | {"head": p["embed"]}, x, x, remat=remat)

    gradient = fshard.value_and_grad(fshard.fsdp(loss))
    by_hand = within(gradient, None).plan(*args, True)
    ours = within(gradient, by_hand.peak_bytes).plan(*args)
    assert json.loads(ours.to_json())["flops"] <= json.loads(by_hand.to_json())["flops"]
