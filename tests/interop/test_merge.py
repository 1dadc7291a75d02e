"""Exports with merged adapters, against peft's own forward and `merge_and_unload`."""

import copy
import json
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import fshard
from fshard.interop.hf import merge

from support.oracle import refused
from support.pool import on, on_both, slow, slow_except

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
EXPERTS = SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2}
T5 = {"vocab_size": 23, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES),
    "tied": ("Qwen2ForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "scaled": ("Gemma2ForCausalLM", SIZES),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 23, "n_embd": 8, "n_layer": 1, "n_head": 2}),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "gpt-oss": ("GptOssForCausalLM", EXPERTS),  # Its experts have their inputs first.
    "t5": ("T5ForConditionalGeneration", T5),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
    ),
}
IDS = torch.tensor([[3, 5, 7, 11, 13], [4, 9, 16, 2, 22]])
LINEAR, EMBEDDING = {"target_modules": "all-linear"}, {"target_modules": ["embed_tokens"]}
QUERY = {"target_modules": ["q_proj"]}
OF_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], **QUERY}
TYING = {"ensure_weight_tying": True}
CASES = {
    "patterns": ("llama", LINEAR | {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"o_proj": 1}}),
    "rsLoRA": ("llama", LINEAR | {"use_rslora": True}),
    "DoRA": ("llama", {"target_modules": ["embed_tokens", "up_proj"], "use_dora": True}),
    "Conv1D": ("gpt2", LINEAR | {"bias": "all"}),
    "Conv1D with DoRA": ("gpt2", LINEAR | {"use_dora": True}),
    "biases": ("tied", QUERY | {"lora_bias": True}),
    "convolutions": ("resnet", {"target_modules": ["convolution"], "use_dora": True}),
    "head": ("llama", {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}),
    "experts": ("mixtral", OF_EXPERTS),
    "transposed experts": ("gpt-oss", OF_EXPERTS),
    "tied copies": ("tied", QUERY | TYING | {"modules_to_save": ["embed_tokens"]}),
    "tied tokens": ("tied", QUERY | {"trainable_token_indices": [3, 22]}),
}
"""Those that `merge_and_unload` gets right."""
TIES = {
    "tied adapters": ("tied", EMBEDDING | TYING),
    "tied adapters of two scales": ("tied", EMBEDDING | TYING | {"alpha_pattern": {"lm_head": 1}}),
    "the embedding alone": ("scaled", EMBEDDING),
    "the head alone": ("tied", {"target_modules": ["lm_head"]}),
    "a copy of the head": ("tied", QUERY | {"modules_to_save": ["lm_head"]}),
    "the head of T5": ("t5", {"target_modules": ["lm_head"]}),
}
STILL_TIED = ("biases", "tied copies", "tied tokens", "tied adapters")


def logits(model):
    if model.main_input_name == "pixel_values":
        return model(pixel_values=torch.linspace(-1, 1, 384).view(2, 3, 8, 8)).logits
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **more).logits


def saved(name, folder, dtype=torch.float32):
    torch.manual_seed(1)
    cls = getattr(hf, MODELS[name][0])
    model = cls(cls.config_class(**MODELS[name][1]))
    for x in model.parameters():
        x.data += torch.randn(x.shape) / 8
    model.to(dtype).save_pretrained(folder)
    return cls.from_pretrained(folder)


def trained(base, lora):
    """A peft model in which every trained weight has moved."""
    model = peft.get_peft_model(base, copy.deepcopy(lora)).eval()
    for x in model.parameters():
        if x.requires_grad:
            x.data += torch.randn(x.shape) / 4
    return model


def shards_of(model, mesh):
    _, params, frozen, buffers = fshard.from_module(model)
    return fshard.shard(params | frozen, mesh) | buffers


@pytest.fixture(scope="module")
def alone():
    return fshard.make_mesh(device="cpu")


@pytest.mark.parametrize("case", slow_except([*CASES, *TIES], "patterns", "the head alone"))
def test_merged_and_unmerged_adapters_give_the_logits_of_peft(case, alone, tmp_path):
    name, options = (CASES | TIES)[case]
    base, lora = saved(name, tmp_path / "base"), peft.LoraConfig(r=2, **options)
    load, before = type(base).from_pretrained, logits(base)
    model = trained(base, lora)
    tree, expected = shards_of(model, alone), logits(model)
    assert not torch.allclose(expected, before, atol=1e-3)
    with mock.patch.object(merge, "_SLAB", 24):
        for out, merging in (("merged", True), ("adapters", False)):
            fshard.export_pretrained(
                tmp_path / out, tree, like=tmp_path / "base", lora=lora, merge=merging
            )
    torch.testing.assert_close(fshard.gather(tree), fshard.gather(shards_of(model, alone)))
    torch.testing.assert_close(logits(ours := load(tmp_path / "merged")), expected)
    unmerged = peft.AutoPeftModel.from_pretrained(tmp_path / "adapters")
    torch.testing.assert_close(logits(unmerged), expected)
    if case in CASES:
        torch.testing.assert_close(ours.state_dict(), model.merge_and_unload().state_dict())
    if name in ("tied", "scaled"):
        has_head = "lm_head.weight" in load_file(tmp_path / "merged" / "model.safetensors")
        assert ours.config.tie_word_embeddings == (case in STILL_TIED) != has_head


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A base in bfloat16, with trained adapters in a folder of their own."""
    folder = tmp_path_factory.mktemp("narrow")
    model = trained(saved("llama", folder / "base", torch.bfloat16), peft.LoraConfig(**LINEAR))
    model.save_pretrained(folder / "adapters")
    return folder


def merged_by_peft(folder, dtype):
    return peft.AutoPeftModel.from_pretrained(folder, dtype=dtype).merge_and_unload().state_dict()


@on_both(2)
def test_a_merge_rounds_once_to_the_dtype_that_is_asked_for(mesh, narrow, tmp_path):
    wide = merged_by_peft(narrow / "adapters", torch.float32)
    for stored, asked, written in [
        (None, None, torch.bfloat16),
        (None, torch.float32, torch.float32),
        (torch.float32, "auto", torch.bfloat16),
    ]:
        _, params, frozen, _ = fshard.from_pretrained(narrow / "adapters", mesh, dtype=stored)
        out = tmp_path / str(asked)
        fshard.export_pretrained(
            out, params | frozen, like=narrow / "adapters", merge=True, dtype=asked
        )
        expected = {key: x.to(written) for key, x in wide.items()}
        torch.testing.assert_close(load_file(out / "model.safetensors"), expected)
        assert hf.AutoConfig.from_pretrained(out).dtype == written


@on(slow(2))
def test_a_merge_does_not_depend_on_a_tensor_axis(mesh, narrow, tmp_path):
    mesh, like = fshard.make_mesh({"tensor": 2}, device="cpu"), narrow / "adapters"
    _, params, frozen, _ = fshard.from_pretrained(
        like, mesh, dtype=torch.float32, tensor_axis="tensor"
    )
    fshard.export_pretrained(tmp_path, params | frozen, like=like, merge=True, max_shard_size=999)
    found = hf.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(found, merged_by_peft(like, torch.float32))


@on(2)
def test_what_cannot_be_merged_or_cast_is_refused(mesh, narrow, tmp_path):
    base, adapters = narrow / "base", narrow / "adapters"
    _, params, frozen, _ = fshard.from_pretrained(adapters, mesh)
    with refused("lacks", "base_layer.weight", "params | frozen"):
        fshard.export_pretrained(tmp_path, params, like=adapters, merge=True)
    with refused("merge is", "same on every rank"):
        fshard.export_pretrained(tmp_path, params | frozen, like=adapters, merge=mesh.rank == 0)
    with refused("merge=True needs adapters"):
        fshard.export_pretrained(tmp_path, frozen, like=base, merge=True)
    for options, word in [
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "ALora"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"lora_bias": True}, "has no bias"),
    ]:
        with refused("cannot merge", word):
            lora = peft.LoraConfig(**options)
            fshard.export_pretrained(tmp_path, params | frozen, like=base, lora=lora, merge=True)
    with refused("dtype is 'half'"):
        fshard.export_pretrained(tmp_path, params, like=adapters, dtype="half")
    large = fshard.tree.map(lambda x: x * 1e6, params)
    with refused("lora_A", "float16 cannot hold"):
        fshard.export_pretrained(tmp_path, large, like=adapters, dtype=torch.float16)
    assert not list(tmp_path.glob("*.safetensors"))


# Adapters that peft ties by transposed views.


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    saved("tied", folder)
    return folder


@on_both(2)
def test_tied_adapters_train_as_in_peft(mesh, tied, tmp_path):
    lora = peft.LoraConfig(r=2, **EMBEDDING, **TYING)
    apply, params, frozen, buffers = fshard.from_pretrained(tied, mesh, lora=lora)
    base = hf.Qwen2ForCausalLM.from_pretrained(tied)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, copy.deepcopy(lora))
    sgd = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.1)

    def loss(params, frozen, ids):
        return apply(params | frozen, buffers, input_ids=ids, labels=ids, use_cache=False)[0].loss

    eager, lazy = (fshard.value_and_grad(fshard.fsdp(loss, lazy=x)) for x in (False, True))
    for step in (eager, fshard.jit(eager), lazy):
        ours, grads = step(params, frozen, IDS.to(mesh.device))
        params = fshard.tree.map(lambda x, g: x - 0.1 * g, params, grads)
        (theirs := model(input_ids=IDS, labels=IDS).loss).backward()
        sgd.step()
        sgd.zero_grad()
        torch.testing.assert_close(ours.cpu(), theirs)
    fshard.export_pretrained(tmp_path, params, like=tied, lora=lora)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected)
    assert fshard.from_pretrained(tmp_path, mesh)[1].keys() == params.keys()


@pytest.mark.slow
def test_tied_adapters_that_peft_has_let_drift_apart_stay_apart(alone, tmp_path):
    base = saved("tied", tmp_path / "base", torch.bfloat16)
    trained(base, peft.LoraConfig(r=2, **EMBEDDING, **TYING)).save_pretrained(tmp_path / "a")
    _, params, frozen, _ = fshard.from_pretrained(tmp_path / "a", alone, dtype=torch.float32)
    fshard.export_pretrained(tmp_path / "b", params | frozen, like=tmp_path / "a")
    before, after = (load_file(tmp_path / x / "adapter_model.safetensors") for x in "ab")
    torch.testing.assert_close(after, before, check_dtype=False)
    fshard.export_pretrained(tmp_path / "c", params | frozen, like=tmp_path / "a", merge=True)
    assert json.loads((tmp_path / "c" / "config.json").read_text())["tie_word_embeddings"] is False
