"""from_pretrained and export_pretrained, against transformers' and peft's own loaders."""

import json
import os
import shutil
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fshard
from fshard import FshardError

from support.pool import on, run, slow

TEXT = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
DECODER = TEXT | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 4}
IDS = {"input_ids": torch.tensor([[3, 5, 7, 11, 13], [4, 9, 16, 2, 22]])}
PAIR = IDS | {"decoder_input_ids": IDS["input_ids"]}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)}
T5 = {"vocab_size": 23, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
GPT2 = {"vocab_size": 23, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 9}
MARIAN = {"vocab_size": 23, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
MARIAN |= {f"{side}_{n}": 1 for side in ("encoder", "decoder") for n in ("layers", "ffn_dim")}
UNSAVED = {f"model.{side}.embed_positions.weight" for side in ("encoder", "decoder")}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, IDS),
    "tied": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}, IDS),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"bos_token_id": 0, "eos_token_id": 0}, IDS),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 11}, IDS),
    "bert": ("BertForMaskedLM", TEXT | {"num_hidden_layers": 1}, IDS),
    "t5": ("T5ForConditionalGeneration", T5, PAIR),
    "marian": ("MarianMTModel", MARIAN, PAIR),  # Its position tables are weights, yet not saved.
    "vit": (
        "ViTForImageClassification",
        TEXT | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        PIXELS,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
        PIXELS,
    ),
}


def model_class(name):
    return getattr(hf, MODELS[name][0])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a tiny model in which no weight or statistic has its default value."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            torch.manual_seed(1)
            model = model_class(name)(model_class(name).config_class(**MODELS[name][1]))
            for x in model.state_dict().values():
                x += torch.rand(x.shape) / 4 if x.is_floating_point() else 3
            model.save_pretrained(root / name, max_shard_size="2KB" if name == "llama" else "1GB")
        return root / name

    return folder


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / name)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loaded(mesh, folder, inputs=IDS, **options):
    """The logits, and the full parameters, frozen weights and buffers."""
    apply, params, frozen, buffers = fshard.from_pretrained(folder, mesh, **options)
    assert all(isinstance(x, fshard.Sharded) for x in (params | frozen).values())
    params, frozen = fshard.gather((params, frozen))
    return apply(params | frozen, buffers, **inputs)[0].logits, params, frozen, buffers


def assert_same_model(results, reference, inputs=IDS):
    expected = dict((*reference.named_parameters(), *reference.named_buffers()))
    for logits, params, frozen, buffers in results:
        torch.testing.assert_close(params | frozen | buffers, expected, rtol=0, atol=0)
        torch.testing.assert_close(logits, reference.requires_grad_(False)(**inputs).logits)


def refusal(mesh, folder, **options):
    with pytest.raises(FshardError) as caught:
        fshard.from_pretrained(folder, mesh, **options)
    return str(caught.value)


def assert_refused(folder, *words, **options):
    for message in run(2, refusal, folder, **options):
        assert all(word in message for word in words), message


def halve_and_export(mesh, folder, out, inputs, **options):
    logits, *_ = loaded(mesh, folder, inputs, **options)
    apply, params, frozen, buffers = fshard.from_pretrained(folder, mesh, **options)
    params = fshard.tree.map(lambda x: x / 2 + 0.01, params)
    same = {key: options[key] for key in options.keys() & {"lora", "model_class", "config"}}
    fshard.export_pretrained(out, params | frozen | buffers, like=folder, **same)
    after = fshard.fsdp(apply)(params | frozen, buffers, **inputs)[0].logits
    assert not torch.allclose(after, logits)
    return after


QUICK = ("llama", "gpt2", "mixtral", "resnet")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_a_model_loads_and_exports_as_in_transformers(saved, name, tmp_path):
    folder, inputs = saved(name), MODELS[name][2]
    reference = model_class(name).from_pretrained(folder)
    assert_same_model(run(2, loaded, folder, inputs), reference, inputs)

    logits, _ = run(2, halve_and_export, folder, tmp_path, inputs)
    torch.testing.assert_close(model_class(name).from_pretrained(tmp_path)(**inputs).logits, logits)
    keys = {key for path in folder.glob("*.safetensors") for key in load_file(path)}
    assert set(load_file(tmp_path / "model.safetensors")) - UNSAVED == keys


def last_dim(path, x):
    return {"shard": -1}


@pytest.mark.parametrize(
    "world, options", [(3, {"rule": last_dim}), ("2x2", {}), (1, {"dtype": torch.bfloat16})]
)
def test_an_index_of_many_files_loads_on_any_mesh(saved, world, options):
    folder = saved("llama")
    assert len(list(folder.glob("*.safetensors"))) > 1
    reference = hf.LlamaForCausalLM.from_pretrained(folder, dtype=options.get("dtype"))
    assert_same_model(run(world, loaded, folder, **options), reference)


def test_weights_that_the_model_keeps_wide_stay_wide(saved):
    reference = model_class("t5").from_pretrained(saved("t5"), dtype=torch.float16)
    assert {x.dtype for x in reference.parameters()} == {torch.float16, torch.float32}
    assert_same_model(run(1, loaded, saved("t5"), PAIR, dtype=torch.float16), reference, PAIR)


def test_keys_may_lack_the_base_models_prefix(saved, copied):
    folder = copied("gpt2")
    rewrite(folder, lambda t: {key.removeprefix("transformer."): x for key, x in t.items()})
    assert_same_model(run(2, loaded, folder), model_class("gpt2").from_pretrained(saved("gpt2")))


def test_legacy_names_are_renamed(saved, copied):
    folder = copied("bert")
    rewrite(folder, lambda t: {k.replace("Norm.weight", "Norm.gamma"): x for k, x in t.items()})
    assert_same_model(run(2, loaded, folder), model_class("bert").from_pretrained(saved("bert")))


@pytest.mark.parametrize("case", ["only the head", "both equal", "both different"])
def test_ties_follow_the_files_as_in_transformers(copied, tmp_path, case):
    def change(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if case == "only the head":
            del tensors["model.embed_tokens.weight"]
        if case == "both different":
            tensors["lm_head.weight"][-1, -1] += 1
        return tensors

    folder, cls = copied("tied"), model_class("tied")
    rewrite(folder, change)
    results = run(2, loaded, folder)
    assert ("lm_head.weight" in results[0][1]) == (case == "both different")
    assert_same_model(results, cls.from_pretrained(folder))
    logits, _ = run(2, halve_and_export, folder, tmp_path / "out", IDS)
    torch.testing.assert_close(cls.from_pretrained(tmp_path / "out")(**IDS).logits, logits)


@pytest.mark.parametrize(
    "name, options",
    [
        ("llama", {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}),
        ("tied", {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    ],
)
def test_adapters_start_as_pefts_own_and_export_to_peft(saved, tmp_path, name, options):
    folder, lora = saved(name), peft.LoraConfig(r=2, **options)
    results = run(2, loaded, folder, lora=lora, seed=5)
    base = model_class(name).from_pretrained(folder)
    torch.manual_seed(5)
    reference = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
    assert set(results[0][1]) == {n for n, x in reference.named_parameters() if x.requires_grad}
    assert_same_model(results, reference)

    logits, _ = run(2, halve_and_export, folder, tmp_path, IDS, lora=lora)
    again = peft.PeftModel.from_pretrained(model_class(name).from_pretrained(folder), tmp_path)
    torch.testing.assert_close(again(**IDS).logits, logits)
    assert not (tmp_path / "model.safetensors").exists()


def save_adapters(base, folder, **options):
    """A peft model on `base` in which every trained weight has moved."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    for x in model.parameters():
        x.data += torch.rand(x.shape) * x.requires_grad
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("by", ["its own name", "lora="])
def test_training_continues_from_pefts_adapters(saved, tmp_path, by):
    base, first = model_class("llama").from_pretrained(saved("llama")), tmp_path / "first"
    reference = save_adapters(base, first, target_modules="all-linear", modules_to_save=["norm"])
    name, options = (first, {}) if by == "its own name" else (saved("llama"), {"lora": first})
    results = run(2, loaded, name, **options)
    assert set(results[0][1]) == {n for n, x in reference.named_parameters() if x.requires_grad}
    assert_same_model(results, reference)

    logits, _ = run(2, halve_and_export, name, tmp_path / "second", IDS, **options)
    again = peft.AutoPeftModel.from_pretrained(tmp_path / "second")
    torch.testing.assert_close(again(**IDS).logits, logits)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_embeddings_that_peft_saved_with_its_adapters_are_kept(saved, tmp_path):
    base, first = model_class("llama").from_pretrained(saved("llama")), tmp_path / "first"
    base.resize_token_embeddings(26, mean_resizing=False)
    reference = save_adapters(base, first)
    assert_refused(first, "as (26, 8) instead of (23, 8)", "config")
    assert_same_model(run(2, loaded, first, config=base.config), reference)
    run(2, halve_and_export, first, tmp_path, IDS, config=base.config)
    before, after = (load_file(x / "adapter_model.safetensors") for x in (first, tmp_path))
    key = "base_model.model.lm_head.weight"
    assert before.keys() == after.keys() and torch.equal(before[key], after[key])


def test_adapters_that_do_not_fit_are_refused(saved, copied, tmp_path):
    base, folder = copied("llama"), tmp_path / "adapters"
    save_adapters(model_class("llama").from_pretrained(base), folder)
    assert_refused(folder, "Leave out lora=", lora=peft.LoraConfig())
    assert_refused(base, "no adapter_config.json", lora=base)
    tensors = load_file(file := folder / "adapter_model.safetensors")
    save_file({key.replace("1.self", "7.self"): x for key, x in tensors.items()}, file)
    assert_refused(folder, 'lacks "base_model.model.model.layers.1', "extra")
    base.rename(tmp_path / "moved")
    assert_refused(folder, "base of the adapters", "lora=")


@pytest.mark.parametrize(
    "name, world, options",
    [
        ("llama", 3, {}),
        ("tied", 2, {"rule": last_dim}),
        *(slow(name, 2, {}) for name in ("marian", "bert")),
    ],
)
def test_a_larger_vocabulary_keeps_its_rows_and_adds_their_mean(
    saved, tmp_path, name, world, options
):
    folder, inputs = saved(name), MODELS[name][2]
    reference = model_class(name).from_pretrained(folder)
    before = {key: x.clone() for key, x in reference.state_dict().items()}
    reference.resize_token_embeddings(40)
    results = run(world, loaded, folder, inputs, config=reference.config, **options)
    for key, x in reference.state_dict().items():  # transformers adds a little noise to the mean.
        if x.shape != before[key].shape:
            dim = x.shape.index(40)
            x.narrow(dim, 23, 17).copy_(before[key].double().mean(dim, keepdim=True))
    assert_same_model(results, reference, inputs)
    logits = run(world, halve_and_export, folder, tmp_path, inputs, config=reference.config)[0]
    torch.testing.assert_close(model_class(name).from_pretrained(tmp_path)(**inputs).logits, logits)


def test_new_tokens_must_be_saved_with_the_adapters(saved, tmp_path):
    folder = saved("llama")
    config = hf.AutoConfig.from_pretrained(folder, vocab_size=25)
    assert_refused(
        folder, "lm_head.weight", "modules_to_save", config=config, lora=peft.LoraConfig()
    )
    lora = peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"])
    logits, _ = run(2, halve_and_export, folder, tmp_path, IDS, config=config, lora=lora)
    base = model_class("llama").from_pretrained(folder)
    base.resize_token_embeddings(25)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(**IDS).logits, logits)
    torch.testing.assert_close(run(2, loaded, tmp_path, config=config)[0][0], logits)
    config.vocab_size = 20
    assert_refused(folder, "as (23, 8) instead of (20, 8)", config=config)


def export_scaled(mesh, folder, out, scale, size):
    _, params, _, buffers = fshard.from_pretrained(folder, mesh)
    params = fshard.tree.map(lambda x: x * scale, params)
    fshard.export_pretrained(out, params | buffers, like=folder, max_shard_size=size)
    with pytest.raises(FshardError, match="max_shard_size"):
        fshard.export_pretrained(out, params | buffers, like=folder, max_shard_size="large")


@pytest.mark.slow
def test_a_large_export_is_split_and_replaces_the_files_of_the_last(saved, tmp_path):
    cls, counts = model_class("mixtral"), []
    original = cls.from_pretrained(saved("mixtral")).state_dict()
    for scale, size in enumerate(["1GB", "9KB", 20_000, "1GB"], 2):
        run(2, export_scaled, saved("mixtral"), tmp_path, scale, size)
        expected = {key: x * scale for key, x in original.items()}
        torch.testing.assert_close(cls.from_pretrained(tmp_path).state_dict(), expected)
        counts.append(len(list(tmp_path.glob("model*"))))
        if size == "9KB":
            sizes = [sum(x.nbytes for x in load_file(f).values()) for f in tmp_path.glob("model-*")]
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            assert max(sizes) <= 9000 and sum(sizes) == index["metadata"]["total_size"]
    assert counts[1] > counts[2] > counts[0] == counts[3] == 1


def trained(mesh, folder, **options):
    """The loss and the gradients without and with jit, each from the same random state."""
    apply, params, frozen, buffers = fshard.from_pretrained(folder, mesh, train=True, **options)

    def loss(params, frozen, ids):
        return apply(params | frozen, buffers, input_ids=ids, labels=ids)[0].loss

    step, results = fshard.value_and_grad(fshard.fsdp(loss)), []
    for f in (step, fshard.jit(step)):
        torch.manual_seed(2)
        results.append(fshard.gather(f(params, frozen, IDS["input_ids"])))
    return results


@pytest.mark.slow
def test_train_mode_with_remat_has_the_dropout_and_gradients_of_transformers(saved):
    reference = model_class("gpt2").from_pretrained(saved("gpt2")).train()
    torch.manual_seed(2)
    loss = reference(**IDS, labels=IDS["input_ids"]).loss
    loss.backward()
    for result in run(2, trained, saved("gpt2"), remat=True)[0]:
        torch.testing.assert_close(
            result, (loss, {n: x.grad for n, x in reference.named_parameters()})
        )


def test_a_new_head_is_refused_unless_it_is_named_fresh(saved, tmp_path):
    folder, cls = saved("bert"), hf.AutoModelForSequenceClassification
    options = {"model_class": cls, "config": hf.AutoConfig.from_pretrained(folder, num_labels=30)}
    assert_refused(folder, "lack", "classifier.weight", "cls.predictions", "fresh=", **options)
    options["fresh"] = ["classifier", "bert.pooler"]
    with pytest.warns(UserWarning, match="cls.predictions.*does not use"):
        _, params, _, _ = loaded(fshard.make_mesh(device="cpu"), folder, **options)
    assert 0.015 < params["classifier.weight"].std() < 0.025 and not params["classifier.bias"].any()
    torch.testing.assert_close(run(2, loaded, folder, **options)[1][1], params, rtol=0, atol=0)
    logits, _ = run(2, halve_and_export, folder, tmp_path, IDS, **options)
    torch.testing.assert_close(cls.from_pretrained(tmp_path)(**IDS).logits, logits)


def test_a_fresh_head_is_trained_and_exported_with_the_adapters(saved, tmp_path):
    folder, cls = saved("llama"), hf.AutoModelForSequenceClassification
    options = {"model_class": cls, "fresh": "score"}
    assert_refused(folder, "score.weight", "modules_to_save", lora=peft.LoraConfig(), **options)
    one, lora = {"input_ids": IDS["input_ids"][:1]}, peft.LoraConfig(task_type="SEQ_CLS")
    logits, _ = run(2, halve_and_export, folder, tmp_path, one, lora=lora, **options)
    again = peft.PeftModel.from_pretrained(cls.from_pretrained(folder), tmp_path)
    torch.testing.assert_close(again(**one).logits, logits)


def without(part):
    return lambda folder: rewrite(folder, lambda t: {k: x for k, x in t.items() if part not in k})


def point_outside(folder):
    index = {"weight_map": {"lm_head.weight": "../model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("tied", without("1.mlp.up_proj"), 'lacks "model.layers.1.mlp.up_proj.weight"'),
        ("resnet", without("running_var"), "running_var"),
        ("mixtral", without("experts.3.w1"), "gate_up_proj"),
        ("mixtral", without("experts.3."), "(10, 24, 8) instead of (11, 24, 8)"),
        ("tied", lambda f: configure(f, vocab_size=24), "as (23, 8) instead of (24, 8)"),
        ("tied", lambda f: configure(f, architectures=None), "model_class="),
        ("tied", lambda f: configure(f, model_type="unheard-of"), "unheard-of"),
        ("tied", lambda f: configure(f, quantization_config={"bits": 4}), "quantized"),
        ("tied", lambda f: (f / "config.json").unlink(), "no config.json"),
        ("tied", lambda f: (f / "adapter_config.json").touch(), "no adapter_model.safetensors"),
        ("tied", lambda f: (f / "model.safetensors").unlink(), "no pickles"),
        ("tied", lambda f: os.truncate(f / "model.safetensors", 5000), "safetensors is damaged"),
        ("llama", lambda f: min(f.glob("model-*")).unlink(), "model-00001-of"),
        ("llama", point_outside, "in its own folder"),
    ],
)
def test_files_that_do_not_give_the_whole_model_are_refused(copied, name, change, words):
    change(folder := copied(name))
    assert_refused(folder, words)


@on(2)
def test_bad_options_are_refused(mesh, llama):
    cases = [
        ({"dtype": "bfloat16"}, "torch.float32"),
        ({"config": {"num_labels": 2}}, "AutoConfig"),
        ({"model_class": hf.AutoModelForImageClassification}, "model_class that fits"),
        ({"fresh": ["head"]}, "lm_head"),
        ({"seed": mesh.rank}, "seed is 0 on rank 0"),
        ({"lora": 8}, "LoraConfig"),
        ({"lora": peft.LoraConfig(target_modules=["nothing"])}, "nothing"),
        ({"lora": peft.LoraConfig(use_dora=True)}, "use_dora"),
        ({"lora": peft.LoraConfig(init_lora_weights="pissa")}, "init_lora_weights"),
        ({"lora": peft.LoraConfig(trainable_token_indices=[1])}, "trainable_tokens"),
    ]
    for options, words in cases:
        assert words in refusal(mesh, llama, **options)
    assert "is not a folder" in refusal(mesh, llama / "nowhere")
    with mock.patch.dict(sys.modules, {"transformers": None}):
        assert ".[hf]" in refusal(mesh, llama)


@pytest.fixture
def llama(saved):
    return saved("llama")


def refusal_by_rank(mesh, folders):
    return refusal(mesh, folders[mesh.rank])


def test_ranks_that_read_different_weights_raise(saved, copied):
    rewrite(other := copied("tied"), lambda tensors: {key: -x for key, x in tensors.items()})
    assert all("same model" in text for text in run(2, refusal_by_rank, [saved("tied"), other]))


@on(2)
def test_a_tree_of_another_model_is_not_exported(mesh, llama, tmp_path):
    _, params, _, _ = fshard.from_pretrained(llama, mesh)
    head = params.pop("lm_head.weight")
    with pytest.raises(FshardError, match=r'lacks "lm_head\.weight.*extra "head'):
        fshard.export_pretrained(tmp_path, params | {"head": head}, like=llama)
    with pytest.raises(FshardError, match=r"lacks .*lora_A"):
        fshard.export_pretrained(tmp_path, params, like=llama, lora=peft.LoraConfig())
    assert not os.listdir(tmp_path)


def test_export_copies_the_tokenizer_and_records_the_trees_dtype(copied, tmp_path):
    folder, out = copied("tied"), tmp_path / "out"
    for name in ("tokenizer.json", "merges.txt", "pytorch_model.bin"):
        (folder / name).write_text(name)
    logits = run(1, halve_and_export, folder, out, IDS, dtype=torch.bfloat16)[0]
    assert (out / "tokenizer.json").read_text() == "tokenizer.json"
    assert set(os.listdir(folder)) - set(os.listdir(out)) == {"pytorch_model.bin"}
    torch.testing.assert_close(model_class("tied").from_pretrained(out)(**IDS).logits, logits)


@pytest.mark.long
@pytest.mark.parametrize(
    "name, cls, inputs",
    [
        ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM", IDS),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", IDS),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", PAIR),
    ],
)
def test_a_model_of_the_hub_loads_and_exports(tmp_path, name, cls, inputs):
    for logits in run(2, load_and_export, name, tmp_path, inputs):
        for source in (name, tmp_path):
            reference = getattr(hf, cls).from_pretrained(source, dtype=torch.float32)
            torch.testing.assert_close(logits, reference(**inputs).logits, rtol=1e-4, atol=1e-4)
    ours, theirs = (hf.AutoTokenizer.from_pretrained(source) for source in (tmp_path, name))
    assert ours("Shards, whole again.") == theirs("Shards, whole again.")


def load_and_export(mesh, name, out, inputs):
    apply, params, frozen, buffers = fshard.from_pretrained(name, mesh, dtype=torch.float32)
    fshard.export_pretrained(out, params | frozen | buffers, like=name)
    return fshard.fsdp(apply)(params | frozen, buffers, **inputs)[0].logits
