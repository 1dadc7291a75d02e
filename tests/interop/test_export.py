"""An export has the base's class and files, the dtype asked for, and the stop tokens given."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import fshard

from support.oracle import refused
from support.pool import on, slow, slow_except
from support.tiny_models import MULTIMODAL, save_multimodal
from support.train_data import chat_tokenizer
from support.training import save_tiny_llama

IDS = torch.tensor([[3, 5, 7, 11, 13]])
CAUSAL = hf.AutoModelForCausalLM


@pytest.fixture(scope="module")
def alone():
    return fshard.make_mesh(device="cpu")


def export_again(mesh, base, out, **options):
    _, params, frozen, buffers = fshard.from_pretrained(base, mesh)
    fshard.export_pretrained(out, params | frozen | buffers, like=base, **options)


def test_named_templates_code_and_the_licence_are_copied(alone, tmp_path):
    base, out = save_tiny_llama(tmp_path / "base"), tmp_path / "out"
    for name in ("LICENSE.txt", "tokenization_mine.py", "train.py", "data.jsonl"):
        (base / name).touch()
    for words in ("first", "second"):
        chat_tokenizer({"default": "plain", "tool_use": words}).save_pretrained(base)
        export_again(alone, base, out)
        templates = hf.AutoTokenizer.from_pretrained(out).chat_template
        assert templates == {"default": "plain", "tool_use": words}
    assert {x.name for x in base.iterdir() if not (out / x.name).exists()} == {
        "train.py",
        "data.jsonl",
    }


@pytest.mark.parametrize(
    ("generation", "given", "expected"),
    [
        ({"eos_token_id": [2, 7], "top_k": 3, "do_sample": True}, 9, [2, 7, 9]),
        ({"eos_token_id": 7}, 2, [7, 2]),  # The base's own config has 2.
        ({"eos_token_id": 7}, 7, 7),
        (None, [9, 8], [2, 9, 8]),
    ],
)
def test_a_stop_token_of_the_config_stops_generation(generation, given, expected, alone, tmp_path):
    base, out = save_tiny_llama(tmp_path / "base"), tmp_path / "out"
    (file := base / "generation_config.json").unlink()
    if generation:
        file.write_text(json.dumps(generation))
    export_again(alone, base, out, config=hf.AutoConfig.from_pretrained(base, eos_token_id=given))
    ours, theirs = (CAUSAL.from_pretrained(x).generation_config for x in (out, base))
    assert (ours.eos_token_id, ours.top_k, ours.bos_token_id) == (
        expected,
        theirs.top_k,
        theirs.bos_token_id,
    )


@pytest.mark.slow
def test_a_narrow_export_keeps_wide_what_the_model_does(alone, tmp_path):
    config = hf.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    hf.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    narrow = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "base", dtype=torch.float16)
    narrow.save_pretrained(tmp_path / "theirs")
    export_again(alone, tmp_path / "base", tmp_path / "ours", dtype=torch.float16)
    ours, theirs = (load_file(tmp_path / x / "model.safetensors") for x in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert {x.dtype for x in ours.values()} == {torch.float16, torch.float32}


def test_the_bases_dtype_is_that_of_its_files_if_its_config_has_none(alone, tmp_path):
    base, out = save_tiny_llama(tmp_path / "base"), tmp_path / "out"
    CAUSAL.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    hf.AutoConfig.from_pretrained(base, dtype=None).save_pretrained(base)
    _, params, _, _ = fshard.from_pretrained(base, alone, dtype=torch.float32)
    fshard.export_pretrained(out, params, like=base, dtype="auto")
    torch.testing.assert_close(*(load_file(x / "model.safetensors") for x in (out, base)))


@pytest.fixture(params=slow_except(MULTIMODAL))
def multimodal(request, tmp_path):
    return type(save_multimodal(request.param, tmp_path / "base")), tmp_path / "base"


@on(slow(2))
def test_a_language_model_goes_back_into_its_multimodal_model(mesh, multimodal, tmp_path):
    whole, base = multimodal

    def moved(**options):
        apply, params, frozen, buffers = fshard.from_pretrained(
            base, mesh, model_class=CAUSAL, **options
        )
        tree = fshard.tree.map(lambda x: x / 2 + 0.05, params) | frozen
        output, _ = fshard.fsdp(apply)(tree, buffers, input_ids=IDS, use_cache=False)
        return tree | buffers, output.logits

    def check(model):
        torch.testing.assert_close(model(input_ids=IDS, use_cache=False).logits, logits)

    def check_whole(out):
        assert hf.AutoConfig.from_pretrained(out).architectures == [whole.__name__]
        before, after = (load_file(x / "model.safetensors") for x in (base, out))
        assert before.keys() == after.keys()
        towers = [key for key in before if "visual" in key or "vision" in key]
        assert towers and all(torch.equal(before[key], after[key]) for key in towers)
        check(whole.from_pretrained(out))
        check(CAUSAL.from_pretrained(out))

    tree, logits = moved()
    fshard.export_pretrained(tmp_path / "full", tree, like=base, model_class=CAUSAL)
    check_whole(tmp_path / "full")

    # peft cannot adapt Llama 4's router. That model's vision tower has a q_proj too.
    targets = ["q_proj", "lm_head"] if "Llama" in whole.__name__ else "all-linear"
    lora = peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM")
    tree, logits = moved(lora=lora)
    fshard.export_pretrained(tmp_path / "merged", tree, like=base, lora=lora, merge=True)
    check_whole(tmp_path / "merged")
    for cls in (None, CAUSAL):
        out = tmp_path / ("part" if cls else "whole")
        fshard.export_pretrained(out, tree, like=base, lora=lora, model_class=cls)
        check(peft.PeftModel.from_pretrained((cls or whole).from_pretrained(base), out))
        check(peft.AutoPeftModelForCausalLM.from_pretrained(out))
        apply, params, frozen, buffers = fshard.from_pretrained(out, mesh, model_class=cls)
        check(lambda **inputs: fshard.fsdp(apply)(params | frozen, buffers, **inputs)[0])

    lora.alpha_pattern = {"model.layers.0.self_attn.q_proj": 1}
    with refused("alpha_pattern", "Pass the model_class"):
        fshard.export_pretrained(tmp_path / "refused", tree, like=base, lora=lora)
