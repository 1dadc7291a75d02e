"""Under `jit`, a model's masks are never built, and one that hides little costs nothing."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import fshard
from fshard.plan.attention import ranges
from fshard.plan.attention.operators import Forward

from support import allocator
from support.attention_calls import AttentionCalls, squares
from support.budgets import least, within
from support.oracle import autograd, close, randn
from support.pool import on, on_both, slow, slow_except

SIZE = {"vocab_size": 23, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "llama": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 8},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 4},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "bert": {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
}


def build(kind, device, dtype=torch.float64):
    config = hf.AutoConfig.for_model(kind, **SIZE, **MODELS[kind])
    automatic = hf.AutoModelForMaskedLM if kind == "bert" else hf.AutoModelForCausalLM
    return automatic.from_config(config).to(device, dtype)


def batch_of(kind, seed, device, length=7):
    ids = torch.randint(3, 23, (2, length), generator=torch.Generator().manual_seed(seed))
    mask, places = torch.ones_like(ids), torch.arange(length).repeat(2, 1)
    mask[1, : 2 * (kind == "padded")] = 0
    places[1] %= 4 if kind == "packed" else length
    extra = {"attention_mask": mask} if kind in ("ones", "padded") else {"position_ids": places}
    batch = {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: x.to(device) for name, x in (batch if kind == "bare" else batch | extra).items()}


def plain(model, batches):
    """The gradient of the mean loss, and the kernels of each batch."""
    model.zero_grad()
    calls = []
    for batch in batches:
        with AttentionCalls() as seen:
            (model(**batch, use_cache=False).loss / len(batches)).backward()
        calls.append(seen.calls)
    return {name: x.grad.clone() for name, x in model.named_parameters()}, calls


def functional(model, mesh, **options):
    apply, params, _, buffers = fshard.from_module(model, **options)
    loss = fshard.fsdp(lambda p, batch: apply(p, buffers, **batch, use_cache=False)[0].loss)
    return loss, fshard.shard(params, mesh)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", *map(slow, list(MODELS)[1:])])
@on_both(2)
def test_one_plan_with_no_mask_serves_plain_padded_and_packed_batches(mesh, kind):
    on_gpu = mesh.device.type == "cuda"  # There only 16 bits get a fused kernel.
    model = build(kind, mesh.device, torch.bfloat16 if on_gpu else torch.float64)
    loss, params = functional(model, mesh)
    step = fshard.jit(fshard.grad(loss))
    families = [["bare"], ["ones", "padded"], ["unpacked", "packed"]]
    for family in families[1:2] if kind == "bert" else families:
        plans = set()
        for turn in range(2):  # Ranks differ in every call.
            kinds = [family[(turn + rank) % len(family)] for rank in range(mesh.size)]
            batches = [batch_of(k, turn + r, mesh.device) for r, k in enumerate(kinds)]
            expected, calls = plain(model, batches)
            plan = step.plan(params, batches[mesh.rank])
            plans.add(id(plan))
            with AttentionCalls() as seen:
                grads = step(params, batches[mesh.rank])
            close(grads, expected, 2e-2 if on_gpu else 1e-6)
            assert not squares(plan, 7) and len(seen.calls) >= 4
            if kind == "mistral":  # The CPU's kernel has no window.
                assert {call.masked for call in seen.calls} == {not on_gpu}
            elif kinds[mesh.rank] in ("padded", "packed"):
                assert not any(call.masked for call in seen.calls)
            else:
                assert seen.calls == calls[mesh.rank]
        assert len(plans) == 1


def checkpointed(model, mesh):
    model.train().gradient_checkpointing_enable()
    return functional(model, mesh)


WAYS = {
    "remat": lambda model, mesh: functional(model, mesh, remat=[type(model.model.layers[0])]),
    "checkpoint": checkpointed,
}


@pytest.mark.parametrize(
    "way",
    slow_except([*WAYS, "torch.func", "dynamic", "accumulate", "compile"], "remat"),
)
@on_both(1)
def test_masks_compose_with_every_transform(mesh, way):
    model = build("llama", mesh.device)
    loss, params = WAYS.get(way, functional)(model, mesh)
    gradient = (torch.func.grad if way == "torch.func" else fshard.grad)(loss)
    if way == "accumulate":
        gradient = lambda *args: fshard.accumulate(loss, 2)(*args)[1]  # noqa: E731
    dynamic = (lambda path, x: [1]) if way == "dynamic" else None
    step = fshard.jit(gradient, dynamic=dynamic, compile=way == "compile")
    for kind, length in (("ones", 7), ("padded", 9 if dynamic else 7)):
        batch = batch_of(kind, length, mesh.device, length)
        rows = [{name: x[i : i + 1] for name, x in batch.items()} for i in range(2)]
        close(step(params, batch), plain(model, rows if way == "accumulate" else [batch])[0], 1e-6)
        assert not squares(step.plan(params, batch), 7)
        if mesh.device.type == "cpu" and way != "compile":
            with AttentionCalls() as seen:
                step(params, batch)
            assert {call[1:] for call in seen.calls} == {(False, True, 2)}


@pytest.mark.slow
@on_both(1)
def test_a_budget_recomputes_masked_attention_and_holds(mesh):
    def loss(layers, x, documents):
        mask = (documents[:, None] == documents).tril()
        for w in layers:
            x = F.scaled_dot_product_attention(x @ w, x, x, mask).sin()
        return x.sum()

    layers = [randn(16, 16, seed=i) / 4 for i in range(40)]
    x, documents = randn(1, 8, 24, 16, seed=0), torch.arange(24, device=mesh.device) // 7
    args = fshard.shard(layers, mesh), x, documents
    gradient = fshard.grad(fshard.fsdp(loss))
    # On a GPU, the room that is kept for kernels' workspace is a large part of so small a step.
    budget = max(fshard.jit(gradient).plan(*args).peak_bytes * 3 // 7, least(gradient, *args))
    step = within(gradient, budget)
    ops = step.plan(*args)._program.ops
    assert sum(isinstance(op.target, Forward) for op in ops) > len(layers)
    grads, peak = allocator.peak(step, *args)
    close(grads, autograd(lambda w: loss(w, x, documents), layers)[1])
    assert peak <= budget


@on(1)
def test_a_mask_is_examined_once_a_call_and_not_at_all_if_it_is_a_constant(mesh):
    loss, params = functional(build("llama", mesh.device), mesh)
    step = fshard.jit(fshard.grad(loss))
    for kind, count in (("bare", 0), ("ones", 1)):
        step(params, batch := batch_of(kind, 0, mesh.device))
        with mock.patch.object(ranges, "prove", wraps=ranges.prove) as prove:
            step(params, batch)
        assert prove.call_count == count


def attend(qkv, mask, **options):
    return F.scaled_dot_product_attention(*qkv, mask, **options).sin().sum()


def lower(rows, columns, diagonal=0):
    return torch.arange(rows)[:, None] + diagonal >= torch.arange(columns)


MASKS = {
    "causal": (lambda: lower(7, 7), [(False, True)]),
    "full": (lambda: lower(7, 7, 7).expand(2, 1, 7, 7), [(False, False)]),
    "full keys": (lambda: lower(1, 7, 7)[None, None], [(False, False)]),
    "first key": (lambda: lower(1, 7), [(False, False)] * 2),
    "one more": (lambda: lower(7, 7, 1), [(True, False)]),
    "window": (lambda: lower(7, 7) & ~lower(7, 7, -6), [(True, False)]),
    "one head": (lambda: torch.stack([lower(7, 7), lower(7, 7, 1)])[None], [(True, False)]),
    "written": (
        lambda: lower(7, 7).index_fill_(0, torch.arange(6, 7), True).tril_(),
        [(False, True)],
    ),
    "more keys": (lambda: lower(7, 9), [(False, True)] * 2),
}
"""Each with the calls that forward makes: whether they are masked, and whether causal."""


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("constant", [False, True])
def test_a_kernel_gets_no_mask_if_it_needs_none_even_where_that_is_an_argument(name, constant):
    make, flags = MASKS[name]
    qkv = [randn(2, 2, n, 4, seed=i) for i, n in enumerate([7, *[make().shape[-1]] * 2])]
    step = fshard.jit(fshard.grad(lambda qkv, mask: attend(qkv, make() if constant else mask)))
    close(step(qkv, make()), autograd(lambda qkv: attend(qkv, make()), qkv)[1])
    with AttentionCalls() as seen:
        step(qkv, make())
    assert [call[1:3] for call in seen.calls] == flags * 2


def test_a_mask_that_changes_between_layers_is_examined_again():
    def twice(qkv, given):
        mask = given.clone()
        first = attend(qkv, mask)
        mask[3, 1] = False
        second = attend(qkv, mask)
        mask[4, 1] = False
        return first + second * attend(qkv, mask)

    qkv = [randn(1, 2, 5, 4, seed=i) for i in range(3)]
    ours = fshard.jit(fshard.value_and_grad(twice))(qkv, lower(5, 5))
    close(ours, autograd(lambda qkv: twice(qkv, lower(5, 5)), qkv))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_dropout_makes_eager_modes_draws_and_cotangents_may_be_batched():
    def rows(qkv, mask, dropout_p):
        return F.scaled_dot_product_attention(*qkv, mask, dropout_p).sum((0, 1, 3))

    qkv = [randn(1, 2, 5, 4, seed=i) for i in range(3)]
    dropping = fshard.grad(fshard.remat(functools.partial(attend, dropout_p=0.5)))
    jacobians = [torch.func.jacrev(functools.partial(rows, dropout_p=p)) for p in (0, 0.5)]
    for f in (dropping, *jacobians):
        step = fshard.jit(f)
        for diagonal in (0, 1, 5):
            results = []
            for mode in (f, step):
                torch.manual_seed(0)
                results.append([mode(qkv, lower(5, 5, diagonal)), torch.rand(())])
            close(*results)


@pytest.mark.parametrize("meddling", ["none", "write", "source", "no_grad", "hook"])
def test_heads_are_grouped_only_if_they_are_still_plain_repeats(meddling):
    def repeated(x):
        source = x * 2
        with torch.set_grad_enabled(meddling != "no_grad"):
            heads = source[:, :, None].expand(1, 2, 3, 5, 4).reshape(1, 6, 5, 4)
        if meddling == "write":
            heads[:, 1] += 1
        elif meddling == "source":
            source += 1
        elif meddling == "hook":
            heads.register_hook(torch.sign)
        return heads

    def loss(qkv):
        return attend([qkv[0], *map(repeated, qkv[1:])], lower(5, 5))

    qkv = [randn(1, heads, 5, 4, seed=i) for i, heads in enumerate([6, 2, 2])]
    step = fshard.jit(fshard.value_and_grad(loss))
    close(step(qkv), autograd(loss, qkv))
    with AttentionCalls() as seen:
        step(qkv)
    assert {call.key_heads for call in seen.calls} == {2 if meddling == "none" else 6}


@pytest.mark.parametrize("use", ["data", "source data", "hook", "view's hook", "grad", "retain"])
def test_repeated_heads_get_their_own_gradient_if_it_is_asked_for_later(use):
    def loss(qkv):
        sources = [(x * 2)[:, :, None] for x in qkv[1:]]
        views = [x.expand(1, 2, 3, 5, 4) for x in sources]
        k, v = (x.reshape(1, 6, 5, 4) for x in views)
        if "data" in use:
            x = k if use == "data" else sources[0]
            x.data = x.data * 3
        out = attend([qkv[0], k, v], lower(5, 5))
        if "hook" in use:
            (k if use == "hook" else views[0]).register_hook(torch.sign)
        if use == "grad":
            return out * torch.autograd.grad(out, k, retain_graph=True)[0].norm()
        if use == "retain":
            k.retain_grad()
            torch.autograd.grad(out, qkv[1], retain_graph=True)
            return out * k.grad.norm().item()
        return out

    qkv = [randn(1, heads, 5, 4, seed=i) for i, heads in enumerate([6, 2, 2])]
    close(fshard.jit(fshard.value_and_grad(loss))(qkv), autograd(loss, qkv))
