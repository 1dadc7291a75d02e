"""What works row by row runs in tiles, and gives what plain PyTorch does."""

import json
import math
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import fshard
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.summary import loops
from fshard.plan.ir import verify
from fshard.plan.ir.graph import FREE
from fshard.plan.passes import pipeline
from fshard.plan.passes.tiling import tile_rows
from fshard.plan.runtime import row_loop

from support import row_losses as losses
from support.oracle import autograd, close, over, planned, randn
from support.pool import on, on_both, slow
from support.row_losses import CLASSES, WIDTH, entropy, hidden, tokens, weights

FEW = 64
"""So many classes are tiled within `small_tiles`."""


def small_tiles(rows=7, **more):
    return mock.patch.multiple(tile_rows, _CPU_ROWS=rows, _GPU_ROWS=rows, _LEAST_BYTES=0, **more)


def chunks(plan):
    return json.loads(plan.to_json()).get("loss_chunks")


def products(plan, rows, classes=CLASSES):
    return json.loads(plan.to_json())["flops"] / (2 * rows * classes * WIDTH)


def whole(plan, rows, width):
    """The tensors outside any loop with about so many elements."""
    values = (v for op in plan._program.ops for v in op.outs)
    return [v for v in values if 5 * math.prod(v.shape) > 2 * rows * width]


def check(mesh, loss, lengths, classes=CLASSES, **options):
    """The plan, once the value and the gradients are found right."""
    xs = [tokens(rank, length, mesh.device) % classes for rank, length in enumerate(lengths)]
    params = {name: x[:classes].clone() for name, x in weights().items()}
    step = fshard.jit(fshard.value_and_grad(fshard.fsdp(loss)), **options)
    args = fshard.shard(params, mesh), xs[mesh.rank]
    close(step(*args), autograd(over(loss, xs), params), 1e-9)
    return step.plan(*args)


@pytest.mark.parametrize("part", [0, *map(slow, range(1, 4))])
@on(2)
def test_each_form_of_loss_is_tiled_and_right(mesh, part):
    for loss in list(losses.LOOPS)[part::4]:
        plan = check(mesh, loss, [150, 141])
        assert [loop.is_head for loop in loops(plan._program)] == [True] * losses.LOOPS[loss], loss
        assert not whole(plan, 282, CLASSES), loss


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, *map(slow, range(8, 40, 8))])
@on_both(2)
def test_random_losses_on_ranks_whose_lengths_differ(mesh, first):
    lengths = [43, 38]
    for seed in range(first, first + (8 if mesh.device.type == "cpu" else 3)):
        with small_tiles(rows=(7, 16, 45)[seed % 3]):
            plan = check(mesh, losses.composed(seed), lengths, FEW)
        assert chunks(plan) and not whole(plan, 2 * lengths[mesh.rank], FEW), seed


@on(1)
def test_what_mixes_rows_is_left_whole_and_says_why(mesh):
    for loss, why in losses.LEFT_WHOLE.items():
        plan = check(mesh, loss, [140])
        reasons = {tile_rows.why_not_tiled(plan._program, v) for v in whole(plan, 280, CLASSES)[:2]}
        (reason,) = reasons
        assert not chunks(plan) and why in reason and "row_losses.py" in reason, loss


def test_logits_that_are_returned_or_few_are_left_whole():
    def both(p, x):
        logits = F.linear(hidden(p, x), p["head"])
        return entropy(logits, x), logits

    for f, length, why in [
        (fshard.grad(both, has_aux=True), 1100, "the result of mm at test_row_tiles.py"),
        (fshard.grad(losses.by_sequence), 100, "it has too few rows for tiles to save memory"),
    ]:
        plan = fshard.jit(f).plan(weights(), tokens(0, length))
        logits = whole(plan, 2 * length, CLASSES)[-1]
        assert not chunks(plan) and why in tile_rows.why_not_tiled(plan._program, logits)


def test_a_product_that_is_only_cut_up_is_left_whole():
    def attention(w, x):
        return F.scaled_dot_product_attention(*(x @ w).chunk(3, -1)).sum()

    with small_tiles(_LONG=2):
        plan = fshard.jit(fshard.grad(attention)).plan(torch.ones(8, 24), torch.ones(1, 1, 50, 8))
    assert not list(loops(plan._program))


@on_both(2)
def test_one_rank_may_tile_while_another_does_not(mesh):
    each = fshard.Schedule(bucket_bytes=0)
    for loss in (losses.tied, losses.dpo, losses.lora):
        with small_tiles():
            plan = check(mesh, loss, [43, 3], FEW, schedule=each)
        assert any(n > 1 for n, _ in chunks(plan) or []) == (mesh.rank == 0)


@on(2)
def test_a_loss_that_goes_through_a_collective_first_repeats_no_product(mesh):
    def averaged(p, x):
        return fshard.pmean(losses.shifted(p, x), mesh) ** 2

    xs = [tokens(rank, 150) for rank in range(2)]
    step = fshard.jit(fshard.value_and_grad(fshard.fsdp(averaged)))
    args = fshard.shard(weights(), mesh), xs[mesh.rank]
    close(step(*args), autograd(lambda p: over(losses.shifted, xs)(p) ** 2, weights()), 1e-9)
    assert chunks(step.plan(*args)) and products(step.plan(*args), 298) == 3


@on_both(2)
def test_a_head_that_is_split_over_ranks(mesh):
    def split(head, h, labels):
        logits, labels = F.linear(h, head), labels - mesh.rank * FEW
        logits = logits - fshard.pmax(logits.detach().amax(-1, keepdim=True), mesh)
        own = logits.gather(-1, labels.clamp(0, FEW - 1)[:, None])[:, 0]
        own = fshard.psum(own * ((labels >= 0) & (labels < FEW)), mesh)
        return (fshard.psum(logits.exp().sum(-1), mesh).log() - own).mean()

    head, h, labels = randn(2 * FEW, WIDTH, seed=0), randn(80, WIDTH, seed=1), tokens(0, 40) % 128
    args = head.chunk(2)[mesh.rank], h, labels.flatten().to(mesh.device)
    step = fshard.jit(gradient := fshard.value_and_grad(split))
    with small_tiles():
        close(step(*args), gradient(*args))
    close(step(*args)[0], F.cross_entropy(F.linear(h, head), args[2]))
    assert not whole(step.plan(*args), 80, FEW)


@pytest.mark.parametrize(
    "names", ["shifted", slow("dpo measured shifted_in_place halves batch_centred")]
)
@on(1)
def test_dynamic_sizes_share_one_plan(mesh, names):
    params = {name: x[:FEW].clone() for name, x in weights().items()}
    for loss in (getattr(losses, name) for name in names.split()):
        step = fshard.jit(fshard.value_and_grad(loss), dynamic=lambda _, x: [1] * (len(x) == 2))
        with small_tiles(), mock.patch.object(row_loop, "_untiled", side_effect=AssertionError):
            for x in (tokens(0, length) % FEW for length in (43, 3, 58)):
                close(step(params, x), autograd(lambda p: loss(p, x), params), 1e-9)
        assert step.plan(params, x) is step.plan(params, x[:, :9].clone()), loss
        assert not whole(step.plan(params, x), 86, FEW), loss


@on(1)
def test_sizes_that_depend_on_data_and_leave_one_row_or_none(mesh):
    def loss(p, x):
        chosen = x < 9
        return F.cross_entropy(
            F.linear(hidden(p, x)[chosen], p["head"]), x[chosen], reduction="sum"
        )

    step = fshard.jit(fshard.value_and_grad(loss))
    for count in (290, 1, 0):
        x = 9 + tokens(0, 150) % 99
        x.view(-1)[:count] %= 9
        close(step(weights(), x), autograd(lambda p: loss(p, x), weights()), 1e-9)
    assert chunks(step.plan(weights(), x))


@on(1)
def test_donated_weights_microbatches_and_a_budget(mesh):
    x = tokens(0, 300)
    for loss in (losses.z_loss, losses.tied):
        value, grads = autograd(lambda p: loss(p, x), weights())

        def update(p, x):
            logits = losses.logits_of(p, x).detach()
            value, grads = fshard.value_and_grad(loss)(p, x)
            p = {name: w.sub_(grads[name]) for name, w in p.items()}
            return p, value, (logits - logits.mean((0, 1))).amax(-1)

        close(fshard.jit(update, donate=0)(weights(), x), update(weights(), x), 1e-9)
        budget = fshard.Schedule(memory=2**23)
        for step in (
            fshard.jit(fshard.accumulate(loss, 2)),
            fshard.jit(fshard.value_and_grad(loss), schedule=budget),
        ):
            close(step(weights(), x), (value, grads), 1e-9)
            assert chunks(step.plan(weights(), x))


@on(1)
def test_evaluation_and_rows_that_are_all_ignored(mesh):
    x = tokens(0, 150)
    close(fshard.jit(losses.masked)(weights(), x), losses.masked(weights(), x))
    assert chunks(fshard.jit(losses.masked).plan(weights(), x))
    value, grads = fshard.jit(fshard.value_and_grad(losses.ignoring))(weights(), x * 3 % 4095)
    assert value.isnan() and not any(grad.any() for grad in grads.values())


@on(1)
def test_a_label_out_of_range_is_an_error(mesh):
    def loss(p, x, y):
        return entropy(F.linear(hidden(p, x), p["head"]), y)

    for f, label in ((loss, CLASSES), (loss, -1), (fshard.grad(loss), CLASSES)):
        with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
            fshard.jit(f)(weights(), tokens(0, 150), torch.full((2, 150), label))


@on_both(1)
def test_narrow_dtypes_lose_no_more_than_without_tiles(mesh):
    def widened(p, x):
        return 1024 * entropy(losses.logits_of(p, x).float(), x.flip(1))

    x, params = tokens(0, device=mesh.device), weights(torch.float32)
    cases = [(widened, torch.bfloat16), (widened, torch.half), (losses.plain, torch.bfloat16)]
    for loss, dtype in cases:
        gradient, exact = fshard.grad(fshard.cast(loss, dtype)), fshard.grad(loss)(params, x)
        ours, untiled = (step := fshard.jit(gradient))(params, x), gradient(params, x)
        assert chunks(step.plan(params, x))
        for name in exact:
            assert (ours[name] - exact[name]).norm() <= 1.1 * (untiled[name] - exact[name]).norm()


@pytest.mark.parametrize("loss", [losses.plain, losses.shifted, losses.gathered, losses.squared])
def test_cross_entropy_repeats_no_product_and_holds_one_tile(loss):
    x, rows = tokens(0, 2001), 4002 if loss is losses.plain else 4000
    plan = fshard.jit(fshard.grad(fshard.fsdp(loss))).plan(planned(weights()), x)
    assert products(plan, rows) == 3 and f"16 chunks of up to {-(-rows // 16)} rows" in str(plan)
    assert plan.peak_bytes < 1.25 * 251 * CLASSES * 8


def test_a_second_loop_reads_only_backwards_gather_of_the_head():
    each = fshard.Schedule(bucket_bytes=0, prefetch=0)

    def loss(p, x):
        sums = losses.next_log_probs(F.linear(hidden(p, x), p["head"]), x).sum(1)
        return (sums[:, None] * p["other"][0]).sin().sum()

    params = planned(weights() | {"other": weights()["head"]})
    plan = fshard.jit(fshard.grad(fshard.fsdp(loss)), schedule=each).plan(params, tokens(0))
    flow, (first, second) = Flow(plan._program), (op for op in plan._program.ops if op.bodies)
    heads = [{flow.root(v) for v in op.reads if CLASSES in v.shape} for op in (first, second)]
    assert len(heads[0]) == len(heads[1]) == 1 and heads[0] != heads[1]


def test_a_plan_has_as_many_steps_at_any_length():
    def steps(length):
        x = torch.empty(2, length, dtype=torch.long, device="meta")
        params = planned(fshard.tree.map(lambda w: w.to("meta"), weights()), device="meta")
        return len(fshard.jit(fshard.grad(fshard.fsdp(losses.z_loss))).plan(params, x)._steps)

    assert steps(2**12) == steps(2**22)


@pytest.mark.slow
@on(1)
def test_inductor_gets_the_body(mesh):
    with small_tiles(rows=43), torch.profiler.profile() as profile:
        for loss in (losses.each_sequence, losses.plain):
            assert chunks(check(mesh, loss, [43], FEW, compile=True))
    ranges = [event for event in profile.events() if event.name.startswith("Torch-Compiled")]
    assert len(ranges) >= 4  # A region or more in each of two tiles, for each loss.


# Hugging Face's models, unedited.


class Norm(torch.nn.Module):
    """Llama's own would narrow float64."""

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def llama(*, lora=False, wide=True):
    torch.manual_seed(0)
    sizes = {"vocab_size": FEW, "hidden_size": 8, "intermediate_size": 40, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        targets = ["gate_proj", "up_proj", "down_proj", "lm_head"]
        options = {"r": 2, "lora_dropout": 0.1, "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))
    for module in model.modules():
        if wide and "RMSNorm" in type(module).__name__:
            module.__class__ = Norm
    return model.to(torch.float64 if wide else torch.float32).train()


def own_loss(model, mesh, *, remat, dtype=None):
    """The function that gives its value and gradient, and the arguments."""
    apply, params, frozen, buffers = fshard.from_module(model, remat=[LlamaDecoderLayer] * remat)
    buffers = {name: x.to(mesh.device) for name, x in buffers.items()}

    def loss(params, frozen, x):
        return apply(params | frozen, buffers, input_ids=x, labels=x, use_cache=False)[0].loss

    gradient = fshard.value_and_grad(fshard.fsdp(fshard.cast(loss, dtype) if dtype else loss))
    x = tokens(mesh.rank, 64 - 5 * mesh.rank, mesh.device) % FEW
    return gradient, (fshard.shard(params, mesh), fshard.shard(frozen, mesh), x)


def with_every_block():
    """As a budget may have it."""
    finished = pipeline.finished
    return mock.patch.object(
        pipeline, "finished", lambda program: finished(tile_rows.tile_blocks(program, repeat=True))
    )


@pytest.mark.parametrize(
    ("remat", "lora"), [(True, False), slow(True, True), slow(False, False), slow(False, True)]
)
@on(2)
def test_mlps(mesh, remat, lora):
    gradient, args = own_loss(llama(lora=lora), mesh, remat=remat)
    step = fshard.jit(gradient, schedule=fshard.Schedule(bucket_bytes=0))
    blocks = small_tiles(_LONG=2) if remat else with_every_block()
    with small_tiles(), blocks, mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
        results = []
        for f in (step, gradient):
            torch.manual_seed(1)
            results.append(fshard.gather(f(*args)))
        plan = step.plan(*args)
    close(*results, 1e-9)
    shapes = [(*args[2].shape, width) for width in (40, FEW)]
    wide = [op for op in plan._program.ops for v in op.outs if v.shape in shapes]
    # Dropout's draws for the input of each LoRA on a down projection stay whole.
    assert {verify.name(op) for op in wide} == ({"empty_strided.default"} if lora else set())
    assert sum(not loop.is_head for loop in loops(plan._program)) >= 4 and chunks(plan)
    assert "MLPs and norms run in tiles" in str(plan)


@on_both(slow(1))
def test_norms_in_float32_over_a_narrow_model(mesh):
    gradient, args = own_loss(llama(wide=False), mesh, remat=False, dtype=torch.bfloat16)
    exact = fshard.gather(own_loss(llama(wide=False), mesh, remat=False)[0](*args)[1])
    step = fshard.jit(gradient)
    with small_tiles(), with_every_block():
        ours, untiled = (fshard.gather(f(*args)[1]) for f in (step, gradient))
    assert fshard.tree.norm(fshard.tree.map(torch.sub, ours, exact)) < 1.2 * fshard.tree.norm(
        fshard.tree.map(torch.sub, untiled, exact)
    )
    made = (v for op in step.plan(*args)._program.ops if op.target is not FREE for v in op.outs)
    assert not [v for v in made if v.dtype == torch.float32 and v.shape == (2, 64, 8)]
