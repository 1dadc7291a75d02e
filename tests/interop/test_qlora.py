"""A 4-bit base, against peft with bitsandbytes in one process."""

import json
import shutil
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fshard

from support import budgets
from support.live import moves
from support.oracle import close, refused
from support.pool import long, run, slow

DECODER = {"vocab_size": 67, "hidden_size": 64, "intermediate_size": 134, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GPT2 = {"vocab_size": 67, "n_embd": 48, "n_layer": 2, "n_head": 2, "n_positions": 16}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"bos_token_id": 0, "eos_token_id": 0}),
    "qwen": ("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gemma": ("Gemma2ForCausalLM", DECODER),
    "experts": ("Qwen2MoeForCausalLM", DECODER | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "phi3": ("Phi3ForCausalLM", DECODER | {"pad_token_id": 0}),
    "neox": ("GPTNeoXForCausalLM", DECODER),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": 67,
            "d_model": 64,
            "d_kv": 8,
            "d_ff": 32,
            "num_layers": 1,
            "decoder_start_token_id": 0,
        },
    ),
}
SCHEDULE = fshard.Schedule(bucket_bytes=2**12)


def four_bits(kind="nf4", nested=True, **more):
    return hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested, **more
    )


def lora(**more):
    """Both factors are drawn, so that both have gradients."""
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**options | more)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            torch.manual_seed(1)
            cls = getattr(hf, MODELS[name][0])
            model = cls(cls.config_class(**MODELS[name][1]))
            for x in model.parameters():
                x.data += torch.randn(x.shape) / 20
            model.save_pretrained(root / name)
        return root / name

    return folder


def base_model(folder, quantization=None, **options):
    cls = getattr(hf, json.loads((folder / "config.json").read_text())["architectures"][0])
    options |= {"quantization_config": quantization} if quantization else {}
    model = cls.from_pretrained(folder, device_map="cpu", **options)
    for layer in model.modules():  # In eval mode it would repack itself for a bfloat16 kernel.
        layer.support_avx512bf16_for_cpu = False
    return model


def tokens(rank):
    return torch.randint(67, (1 + rank, 9), generator=torch.Generator().manual_seed(rank))


def of_peft(folder, ranks, quantization=None, adapters=None, **options):
    """The mean loss over the ranks' batches, and its gradients."""
    model = base_model(folder, quantization, **options)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, adapters or lora()).eval()
    loss = sum(model(input_ids=tokens(r), labels=tokens(r)).loss for r in range(ranks)) / ranks
    loss.backward()
    return loss.detach(), {n: x.grad for n, x in model.named_parameters() if x.requires_grad}


def loaded(mesh, folder, quantization=None, adapters=None, **options):
    apply, params, frozen, buffers = fshard.from_pretrained(
        folder, mesh, lora=adapters or lora(), quantization_config=quantization, **options
    )

    def loss(params, frozen, x):
        return apply(params | frozen, buffers, input_ids=x, labels=x, use_cache=False)[0].loss

    return loss, (params, frozen, tokens(mesh.rank).to(mesh.device))


def eager(loss):
    return fshard.value_and_grad(fshard.fsdp(loss))


def jitted(loss):
    return fshard.jit(eager(loss), schedule=SCHEDULE)


def lazy(loss):
    return fshard.value_and_grad(fshard.fsdp(loss, lazy=SCHEDULE))


@pytest.mark.parametrize(
    "name",
    [*map(slow, ["gpt2", "experts"]), *map(long, ["llama", "qwen", "gemma", "phi3", "neox", "t5"])],
)
@pytest.mark.parametrize("ranks", [2, long("sockets 3")])
def test_losses_and_gradients_are_those_of_peft(saved, name, ranks):
    expected = of_peft(saved(name), 2 if ranks == 2 else 3, four_bits())
    run(ranks, follows, saved(name), four_bits(), expected)


def follows(mesh, folder, quantization, expected, modes=(eager, jitted, lazy), **options):
    loss, args = loaded(mesh, folder, quantization, **options)
    for mode in modes:
        close(mode(loss)(*args), expected, 1e-5)


@pytest.mark.parametrize("world", [slow("sim 2"), long("2x2"), long("c10d 2"), long(1)])
def test_remat_offload_and_budgets_change_nothing(saved, world, tmp_path):
    expected = of_peft(saved("llama"), {"2x2": 4, 1: 1}.get(world, 2), four_bits())
    run(world, follows_when_pressed, saved("llama"), expected, tmp_path)


def follows_when_pressed(mesh, folder, expected, scratch):
    loss, (params, frozen, x) = loaded(mesh, folder, four_bits(), remat=True)
    close(lazy(loss)(params, frozen, x), expected, 1e-5)
    fshard.save(scratch / "checkpoint", frozen)
    like = fshard.tree.map(torch.zeros_like, frozen)
    offloaded = fshard.to_host(fshard.load(scratch / "checkpoint", like))
    step = fshard.jit(fshard.value_and_grad(fshard.offload(fshard.fsdp(loss))))
    close(step(params, offloaded, x), expected, 1e-5)
    loss, args = loaded(mesh, folder, four_bits())
    least = budgets.least(eager(loss), *args)
    close(budgets.within(eager(loss), least)(*args), expected, 1e-5)


@pytest.mark.long
def test_microbatches_an_expert_axis_and_generation(saved):
    reference = base_model(saved("llama"), four_bits())
    text = reference.generate(tokens(0), max_new_tokens=4, do_sample=False)
    run(2, accumulates_and_generates, saved("llama"), text)
    expected = of_peft(saved("experts"), 2, four_bits(), lora(target_modules=["q_proj", "o_proj"]))
    run(2, follows_with_split_experts, saved("experts"), expected)


def accumulates_and_generates(mesh, folder, text):
    loss, (params, frozen, _) = loaded(mesh, folder, four_bits())
    expected, sharded = eager(loss)(params, frozen, x := tokens(3)), fshard.fsdp(loss)
    keeping = fshard.Schedule(keep_bytes=2**30)
    step = fshard.jit(
        lambda p, frozen, x: fshard.accumulate(lambda p, x: sharded(p, frozen, x), 2)(p, x),
        schedule=keeping,
    )
    close(step(params, frozen, x), fshard.gather(expected), 1e-5)
    close(torch.func.grad(sharded)(params, frozen, x), fshard.gather(expected[1]), 1e-5)

    def generate(model, x):
        with model.disable_adapter():
            return model.generate(x, max_new_tokens=4, do_sample=False)

    apply, params, frozen, buffers = fshard.from_pretrained(
        folder, mesh, lora=lora(), quantization_config=four_bits()
    )
    with torch.inference_mode():
        found, _ = fshard.fsdp(apply.method(generate), lazy=True)(
            params | frozen, buffers, tokens(0)
        )
    close(found, text, 0)


def follows_with_split_experts(mesh, folder, expected):
    apply, params, frozen, buffers = fshard.from_pretrained(
        folder,
        mesh,
        lora=lora(target_modules=["q_proj", "o_proj"]),
        quantization_config=four_bits(),
        expert_axis="shard",
    )

    def loss(params, frozen, x):
        return apply(params | frozen, buffers, input_ids=x, labels=x, use_cache=False)[0].loss

    step = fshard.value_and_grad(fshard.fsdp(loss, local=apply.local))
    close(step(params, frozen, tokens(mesh.rank)), expected, 1e-5)


OPTIONS = {
    "fp4": ({"kind": "fp4", "nested": False}, {}),
    "bfloat16": ({"bnb_4bit_compute_dtype": torch.bfloat16}, {"dtype": torch.bfloat16}),
    "narrow compute": ({"bnb_4bit_compute_dtype": torch.bfloat16}, {}),
    "wide storage": ({"bnb_4bit_quant_storage": torch.bfloat16}, {}),
    "skipped": ({"llm_int8_skip_modules": ["k_proj", "model.layers.1.mlp"]}, {}),
}


@pytest.mark.parametrize(
    "option", [slow("bfloat16"), *map(long, sorted(OPTIONS.keys() - {"bfloat16"}))]
)
def test_each_option_means_what_it_does_in_transformers(saved, option):
    settings, options = OPTIONS[option]
    expected = of_peft(saved("llama"), 2, four_bits(**settings), **options)
    run(2, follows, saved("llama"), four_bits(**settings), expected, [eager], **options)


def stored_in_4_bits(folder, target, quantization):
    base_model(folder, quantization).save_pretrained(target, max_shard_size="20KB")
    return target


@pytest.mark.parametrize(
    ("name", "option"),
    [
        slow("gpt2", "wide storage"),
        long("llama", "fp4"),
        long("llama", "skipped"),
        long("experts", "fp4"),
    ],
)
def test_a_folder_in_4_bits_gives_the_same_leaves(saved, tmp_path, name, option):
    quantization = four_bits(**OPTIONS[option][0])
    folder = stored_in_4_bits(saved(name), tmp_path, quantization)
    run(3, reads_alike, saved(name), folder, quantization, of_peft(folder, 3))


def reads_alike(mesh, full, packed, quantization, expected):
    (loss, read), (_, made) = loaded(mesh, packed), loaded(mesh, full, quantization)
    close(read[1], fshard.gather(made[1]), 0)
    close(eager(loss)(*read), expected, 1e-5)


@pytest.mark.slow
def test_the_base_is_sharded_and_gathered_in_the_bytes_of_bitsandbytes(saved):
    layers = base_model(saved("llama"), four_bits()).named_parameters()
    packed = {name: x.data for name, x in layers if x.dtype == torch.uint8}
    assert len(packed) == 14
    run(2, holds_and_sends, saved("llama"), packed)


def holds_and_sends(mesh, folder, packed):
    loss, (params, frozen, x) = loaded(mesh, folder, four_bits())
    for name, codes in packed.items():
        ours = frozen["base_model.model." + name.replace(".weight", ".base_layer.weight")]
        close(ours, codes, 0)
        assert ours.local.nbytes == codes.nbytes // 2
    once = sum(x.numel() * x.dtype.itemsize for x in (params | frozen).values())
    narrow = fshard.cast(loss, torch.bfloat16, argnums=(0, 1))
    for mode in (jitted, lazy):
        step = mode(narrow)
        step(params, frozen, x)
        with moves() as seen:
            step(params, frozen, x)
        gathers = [(comm, size) for comm, size in seen if comm.kind == "all_gather"]
        assert {comm.dtype for comm, _ in gathers} == {torch.uint8, torch.int32, torch.bfloat16}
        assert sum(size for _, size in gathers) < 2 * once


@pytest.mark.parametrize(("name", "stored"), [slow("gpt2", True), long("llama", False)])
def test_adapters_load_in_peft_and_merge_into_the_decoded_base(saved, tmp_path, name, stored):
    folder, quantization = saved(name), four_bits()
    if stored:
        folder, quantization = stored_in_4_bits(folder, tmp_path / "base", quantization), None
    [loss, _] = run(2, exports, folder, quantization, tmp_path)
    adapted = peft.PeftModel.from_pretrained(
        base_model(folder, quantization), tmp_path / "adapters"
    )
    merged = base_model(tmp_path / "merged")
    assert not hasattr(merged.config, "quantization_config")
    for model in (adapted, merged):
        torch.testing.assert_close(model(input_ids=tokens(0), labels=tokens(0)).loss, loss)


def exports(mesh, folder, quantization, scratch):
    loss, (params, frozen, x) = loaded(mesh, folder, quantization, seed=5)
    for name, merge in (("adapters", False), ("merged", True)):
        fshard.export_pretrained(
            scratch / name, params | frozen, like=folder, lora=lora(), merge=merge
        )
    _, again, _, _ = fshard.from_pretrained(
        scratch / "adapters", mesh, quantization_config=quantization
    )
    close(again, fshard.gather(params), 0)
    return fshard.fsdp(loss)(params, frozen, x)


@pytest.mark.slow
def test_bad_input_is_refused_before_any_weight_is_read(saved, tmp_path):
    other = shutil.copytree(saved("llama"), tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (other / "config.json").write_text(json.dumps(config))
    packed = tmp_path / "packed"
    base_model(saved("llama"), four_bits()).save_pretrained(packed)
    run(2, refuses, saved("llama"), other, packed)
    tensors, key = load_file(packed / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    for name in (
        key,
        f"{key}.absmax",
        f"{key}.nested_absmax",
        f"{key}.quant_state.bitsandbytes__nf4",
    ):
        save_file(tensors | {name: tensors[name][:-1]}, packed / "model.safetensors")
        run(2, finds_damage, packed)


def refuses(mesh, folder, other, packed):
    def load(folder, **options):
        usual = {"lora": lora(), "quantization_config": four_bits()}
        with mock.patch("fshard.interop.hf.load.filled", side_effect=AssertionError):
            fshard.from_pretrained(folder, mesh, **usual | options)

    whole = lora(target_modules=["q_proj"], modules_to_save=["down_proj"])
    bare = lora(target_modules=["q_proj"], target_parameters=["down_proj.weight"])
    for where, options, words in [
        (folder, {"lora": None}, ["quantized weight cannot be trained", "lora="]),
        (packed, {"lora": None, "quantization_config": None}, ["cannot be trained"]),
        (folder, {"lora": whole}, ["down_proj", "cannot be trained", "llm_int8_skip_modules"]),
        (folder, {"lora": bare}, ["down_proj", "cannot be trained", "target_modules"]),
        (folder, {"quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True)}, ["8 bits"]),
        (folder, {"quantization_config": hf.AwqConfig()}, ["awq", "load_in_4bit=True"]),
        (folder, {"quantization_config": "nf4"}, ["'nf4'", "BitsAndBytesConfig"]),
        (folder, {"quantization_config": four_bits("int4")}, ["int4", "nf4"]),
        (folder, {"dtype": torch.float64}, ["float64"]),
        (folder, {"tensor_axis": "shard"}, ["tensor axis", "without quantization"]),
        (other, {"quantization_config": None}, ["gptq", "full precision"]),
        (packed, {"quantization_config": four_bits("fp4")}, ["in nf4", "asks for fp4"]),
    ]:
        with refused(*words):
            load(where, **options)
    with mock.patch.dict(sys.modules, bitsandbytes=None), refused("bitsandbytes", r"\[quantize\]"):
        load(folder)
    loss, args = loaded(mesh, packed)
    with refused("Cannot differentiate", "frozen"):
        fshard.grad(fshard.fsdp(loss), argnums=1)(*args)


def finds_damage(mesh, folder):
    with refused("damaged"):
        loaded(mesh, folder)
