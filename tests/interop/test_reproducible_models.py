"""Hugging Face models with uneven shards train to the same bits on any number of ranks."""

import functools
import hashlib

import optree
import pytest
import torch
import transformers as hf

import fshard
from fshard import optim
from fshard.utils.tensors import raw

from support import pool
from support.pool import long, slow

VOCABULARY = 61
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 20, "intermediate_size": 23}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
DECODER = SIZES | {"num_key_value_heads": 1, "attention_dropout": 0.1}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_positions=13)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, max_position_embeddings=13)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(
            **DECODER | {"hidden_size": 24, "intermediate_size": 40}, num_local_experts=5
        )
    ),
}


def trained(mesh, name, steps, *, jit=True, save=None, load=None):
    """The hash of the state after `steps`, in bfloat16 with dropout, clipping, Muon and AdamW."""
    torch.manual_seed(0)
    model = MODELS[name]().train()
    if mesh.device.type == "cuda":  # Dropout in flash attention is not simulated.
        model.set_attn_implementation("eager")
    apply, full, _, buffers = fshard.from_module(model)
    buffers = {path: x.to(mesh.device) for path, x in buffers.items()}
    optimizer = optim.partition(
        {"muon": optim.muon(0.01), "adamw": optim.adamw(0.01)},
        lambda path, x: "muon" if x.ndim == 2 and "embed" not in path else "adamw",
    )

    def forward(params, tokens):
        return apply(params, buffers, input_ids=tokens, labels=tokens)[0].loss

    def step(params, moments, tokens):
        loss = fshard.fsdp(fshard.cast(forward, torch.bfloat16), lazy=True)
        value, grads = fshard.reproducible(loss, 4)(params, tokens)
        return optimizer.step(params, optim.clip_by_global_norm(grads, 0.5)[0], moments), value

    params, step = fshard.shard(full, mesh), fshard.jit(step, donate=(0, 1)) if jit else step
    state, values = (params, optimizer.init(params)), []
    state = fshard.load(load, state) if load else state
    for number in range(int(state[1]["step"]), steps):
        torch.manual_seed(number)
        tokens = (torch.rand(8, 9) ** 3 * VOCABULARY).long().to(mesh.device)
        state, value = step(*state, tokens)
        values.append(value.item())
        if save and number + 1 == steps // 2:
            fshard.save(save, state)
    assert load or values[-1] < values[0]
    leaves = optree.tree_leaves(fshard.gather(state))
    return hashlib.sha256(b"".join(map(raw, leaves))).hexdigest()


@functools.cache
def after_a_hundred_steps(world):
    return pool.run(world, trained, "llama", 100)[0]


@pytest.mark.long
@pytest.mark.parametrize(("world", "like"), [(2, 1), (3, 1), (7, 1), ("sim 3", "sim 2")])
def test_a_hundred_steps(world, like):
    assert after_a_hundred_steps(world) == after_a_hundred_steps(like)


@pytest.mark.long
def test_saving_on_four_ranks_and_resuming_on_three(tmp_path):
    unbroken = pool.run(4, trained, "llama", 100, save=tmp_path / "half")[0]
    resumed = pool.run(3, trained, "llama", 100, load=tmp_path / "half")[0]
    assert unbroken == resumed == after_a_hundred_steps(1)


@pytest.mark.parametrize(
    ("name", "jit"),
    [
        slow("mixtral", False),
        *(long(name, True) for name in ("gpt2", "bert", "mixtral")),
        *(long(name, False) for name in ("gpt2", "bert")),
    ],
)
def test_other_families(name, jit):
    assert len({pool.run(f"threads {n}", trained, name, 4, jit=jit)[0] for n in (1, 3)}) == 1
