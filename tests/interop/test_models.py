"""Unmodified models against plain PyTorch. Each is recorded unpadded, then checked on padding."""

import copy
import functools

import pytest
import torch
import transformers as hf
from torch import nn

import fshard

from support.oracle import close, counted, eager, randn
from support.pool import long, on, slow
from support.versions import OLD_TRANSFORMERS, RECORDABLE_EXPERTS

SIZE = {"vocab_size": 23, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZE |= {"intermediate_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZE | {"num_key_value_heads": 1, "attention_dropout": 0.1}
BOTH_SIDES = {"vocab_size": 23, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
BOTH_SIDES |= {"bos_token_id": 1, "eos_token_id": 2, "dropout": 0.1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}


def text(seed, padding, length=7):
    ids = torch.randint(3, 23, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, {"none": slice(0), "left": slice(2), "right": slice(-3, None)}[padding]] = 0
    labels = ids.masked_fill(mask == 0, -100)
    return hf.BatchEncoding({"input_ids": ids * mask, "attention_mask": mask, "labels": labels})


def images(seed, padding):
    return {"pixel_values": randn(2, 3, 8, 8, seed=seed), "labels": torch.tensor([seed % 2, 1])}


def speech(seed, padding):
    return {"input_features": randn(2, 4, 12, seed=seed), "labels": text(seed, padding)["labels"]}


def causal(kind, **options):
    config = hf.AutoConfig.for_model(kind, **options)
    return hf.AutoModelForCausalLM.from_config(config)


def lora():
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(causal("llama", **DECODER), config)


class Wrapped(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(23, 8), nn.Linear(8, 23)
        layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.body = (
            nn.LSTM(8, 8, 2, batch_first=True)
            if kind == "lstm"
            else nn.TransformerEncoder(layer, 2)
        )

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        if isinstance(self.body, nn.LSTM):
            x = self.body(x)[0]
        else:
            x = self.body(x, src_key_padding_mask=attention_mask == 0)
        kept = attention_mask.bool()
        return {"loss": nn.functional.cross_entropy(self.head(x)[kept], labels[kept])}


def mixtral():
    options = {"num_local_experts": 4, "output_router_logits": True} | RECORDABLE_EXPERTS
    return causal("mixtral", **DECODER, **options)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=23, decoder_start_token_id=0, **sizes)
    )


def whisper():
    config = hf.WhisperConfig(
        **BOTH_SIDES, num_mel_bins=4, max_source_positions=6, max_target_positions=9
    )
    return hf.WhisperForConditionalGeneration(config)


def resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    return hf.ResNetForImageClassification(config)


MODELS = {
    "gpt2": (lambda: causal("gpt2", **SIZE, n_positions=16), text),
    "llama": (lambda: causal("llama", **DECODER), text),
    "qwen3": (lambda: causal("qwen3", **DECODER, head_dim=8, tie_word_embeddings=True), text),
    "mixtral": (mixtral, text),
    "t5": (t5, text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZE)), text),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZE, image_size=8, patch_size=4)),
        images,
    ),
    "resnet": (resnet, images),
    "whisper": (whisper, speech),
    "lora": (lora, text),
    "lstm": (functools.partial(Wrapped, "lstm"), text),
    "encoder": (functools.partial(Wrapped, "encoder"), text),
}
MARKS = {name: [pytest.mark.slow] for name in MODELS if name not in ("llama", "resnet")}
MARKS["whisper"] += [pytest.mark.skipif(OLD_TRANSFORMERS, reason="it branches on a layerdrop of 0")]
OTHERS = [
    *("mistral", "gemma2", "gemma3_text", "phi", "phi3", "opt", "gpt_neox", "falcon", "bloom"),
    *("olmo2", "qwen2_moe", "qwen3_moe", "starcoder2", "gptj", "mamba", "cohere", "granite"),
    *("gpt_bigcode", "stablelm", "mpt", "gpt_oss", "olmoe", "mamba2", "rwkv", "xglm", "biogpt"),
]


def floats(batch):
    return type(batch)({k: x.float() if x.is_floating_point() else x for k, x in batch.items()})


def check(mesh, model, batches, *, remat=(), **options):
    """`batches` are functions of the rank. Returns how many recordings `jit` made."""
    apply, params, frozen, buffers = fshard.from_module(model.train(), remat=remat)
    params, frozen = fshard.shard((params, frozen), mesh)

    def loss(params, frozen, batch):
        output, changed = apply(params | frozen, buffers, **batch)
        return output["loss"], changed

    gradient = fshard.value_and_grad(fshard.fsdp(loss), has_aux=True)
    jitted, recordings = counted(gradient, **options)
    for batch in batches:
        twins, losses = [copy.deepcopy(model) for _ in range(mesh.size)], []
        for rank, twin in enumerate(twins):
            torch.manual_seed(rank)
            losses.append(twin(**floats(batch(rank)))["loss"])
            losses[-1].backward()
        expected = {
            name: sum(_grad(twin.get_parameter(name)) for twin in twins) / mesh.size
            for name in params
        }
        for f in (gradient, jitted):
            torch.manual_seed(mesh.rank)
            (value, changed), grads = f(params, frozen, floats(batch(mesh.rank)))
            close((value, grads), (sum(losses).detach() / mesh.size, expected), 2e-5)
            close(buffers | changed, dict(twins[mesh.rank].named_buffers()), 1e-5)
    return len(recordings)


def _grad(p):
    return torch.zeros_like(p) if p.grad is None else p.grad


def paddings(make):
    return [functools.partial(make, padding=side) for side in ("none", "left", "right")]


@pytest.mark.parametrize("name", [pytest.param(x, marks=MARKS.get(x, ())) for x in MODELS])
@on(2)
def test_an_unmodified_model(mesh, name):
    make, batch = MODELS[name]
    assert check(mesh, make(), paddings(batch)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [long(x) if i % 4 else x for i, x in enumerate(OTHERS)])
@on(2)
def test_other_architectures(mesh, kind):
    small = {"head_dim": 8, "sliding_window": 4, "rotary_dim": 4, "num_experts": 4, "ffn_dim": 24}
    small |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    small |= {"shared_expert_intermediate_size": 8, "word_embed_proj_dim": 16, "n_groups": 1}
    small |= {"num_key_value_heads": 2, "num_heads": 4, "chunk_size": 4, "state_size": 4}
    defaults = hf.AutoConfig.for_model(kind).to_dict()
    model = causal(kind, **SIZE, **{k: v for k, v in small.items() if k in defaults})
    assert check(mesh, model, paddings(text)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reentrant"), [("gpt2", False), slow("lora", False), ("llama", True)]
)
@on(2)
def test_a_models_own_gradient_checkpointing_with_dropout(mesh, name, reentrant):
    model = MODELS[name][0]()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(mesh, model, paddings(text)[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", slow("mixtral"), slow("t5")])
@on(2)
def test_remat_of_a_models_blocks(mesh, name):
    model = MODELS[name][0]()
    blocks = {type(m) for m in model.modules() if isinstance(m, hf.GradientCheckpointingLayer)}
    check(mesh, model, paddings(text)[:2], remat=blocks)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@on(2)
def test_dynamic_lengths_that_differ_between_ranks(mesh, kind):
    model = causal(kind, **DECODER, **{"sliding_window": 6} if kind == "mistral" else {})
    batches = [lambda r, n=n: text(r, "left", n + r) for n in (4, 9, 12)]
    assert check(mesh, model, batches, dynamic=lambda path, x: [1]) <= 1 + (kind == "mistral")


@on(2)
def test_outputs_with_a_cache_come_back_whole_and_ranks_decode_unevenly(mesh):
    model, batch = causal("llama", **DECODER).eval(), text(mesh.rank, "none")
    apply, params, _, buffers = fshard.from_module(model)
    p = fshard.shard(params, mesh)
    with torch.no_grad():
        expected = model(**batch)
        for mode in (eager, fshard.jit):
            output = mode(fshard.fsdp(lambda p, batch: apply(p, buffers, **batch)[0]))(p, batch)
            assert type(output) is type(expected)
            close(output.logits, expected.logits, 1e-6)
            close(*(o.past_key_values.layers[1].keys for o in (output, expected)), 1e-6)

    options = {"max_new_tokens": 2 + 4 * mesh.rank, "do_sample": False, "eos_token_id": None}
    generate = fshard.fsdp(lambda p, ids: apply.method("generate")(p, buffers, ids, **options)[0])
    close(generate(p, batch["input_ids"]), model.generate(batch["input_ids"], **options))
