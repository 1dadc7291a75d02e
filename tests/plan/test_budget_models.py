"""The tightest budget, and row tiles, on many of transformers' architectures."""

import json

import pytest
import torch

import fshard

from support import allocator, tiny_models
from support.budgets import least, within
from support.oracle import close
from support.pool import on

CAUSAL = ["llama", "gpt2", "gemma2", "granite", "cohere", "opt", "bloom", "phi", "qwen3", "falcon"]
KINDS = [(kind, "AutoModelForCausalLM") for kind in CAUSAL]
KINDS += [(kind, "AutoModelForSeq2SeqLM") for kind in ("t5", "bart")]
KINDS += [("bert", "AutoModelForMaskedLM")]


@pytest.mark.long
@pytest.mark.parametrize(("kind", "auto"), KINDS)
@on(2)
def test_the_least_memory_gives_the_same_gradients(mesh, kind, auto):
    model = next(tiny_models.candidates(kind, auto))
    model.config.decoder_start_token_id = 1
    apply, params, frozen, buffers = fshard.from_module(model)
    tokens = torch.randint(4, 60, (3, 40), generator=torch.Generator().manual_seed(mesh.rank))

    def loss(params, x):
        return apply(params | frozen, buffers, input_ids=x, labels=x)[0].loss

    gradient, args = fshard.value_and_grad(fshard.fsdp(loss)), (fshard.shard(params, mesh), tokens)
    budget = fshard.pmax(least(gradient, *args), mesh).item()
    step = within(gradient, budget)
    torch.manual_seed(1)
    expected = fshard.gather(gradient(*args))
    torch.manual_seed(1)
    result, measured = allocator.peak(step, *args)
    close(result, expected, 1e-4)
    report = json.loads(step.plan(*args).to_json())
    assert measured <= budget and report["budget"]["recomputed"] and report["loss_chunks"]
