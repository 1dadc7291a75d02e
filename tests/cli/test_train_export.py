"""What `fshard train` exports, as transformers and peft then use it."""

from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import fshard
from fshard.cli.train import models

from support.pool import slow_except
from support.tiny_models import save_multimodal
from support.train_data import chat_tokenizer, write_records
from support.training import on_pool, on_rank

CHAT = [{"role": "user", "content": "the rank"}, {"role": "assistant", "content": "saves"}]
load = hf.AutoModelForCausalLM.from_pretrained


def tune(model, out, *flags, record=None, body=on_rank):
    data = write_records(out.with_suffix(".jsonl"), [record or {"messages": CHAT}] * 8)
    words = ["--model", model, "--data", data, "--batch", 2, "--sample", 0, "--warmup", 0]
    result = on_pool(2, out.with_suffix(".log"), *words, "--out", out, *flags, body=body)
    assert result.status == 0
    return " ".join(result.output.split())


@pytest.fixture
def base(tmp_path):
    """In bfloat16. It stops at the end of a text, and its template ends turns otherwise."""
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.save_pretrained(tmp_path / "base")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.2, "attention_dropout": 0.1}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def answer(model, folder, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    return tokenizer.decode(
        model.generate(input_ids=prompt, max_new_tokens=20, **options)[0, prompt.shape[1] :]
    )


@pytest.mark.parametrize("flags", slow_except(["", "--lora"], ""))
def test_a_fine_tuned_base_model_stops_by_itself(flags, base, tmp_path):
    output = tune(base, out := tmp_path / "out", "--steps", 25, "--lr", 0.02, *flags.split())
    if flags:
        assert "this folder's GenerationConfig" in output
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out)
        stopping = hf.GenerationConfig.from_pretrained(out)
        assert answer(adapted, out, generation_config=stopping) == "saves<|im_end|>"
        _, params, frozen, _ = fshard.from_pretrained(out, fshard.make_mesh(device="cpu"))
        fshard.export_pretrained(tmp_path / "merged", params | frozen, like=out, merge=True)
        out = tmp_path / "merged"
    model = load(out)
    assert answer(model, out) == "saves<|im_end|>"
    assert load(base).config.eos_token_id in model.generation_config.eos_token_id
    assert model.dtype == torch.bfloat16 and model.config.attention_dropout == 0.1
    assert len({(x / "model.safetensors").stat().st_size for x in (base, out)}) == 1


@pytest.mark.slow
def test_a_model_of_plain_text_stops_at_its_tokenizers_end_of_text(base, tmp_path):
    (tokenizer := chat_tokenizer()).save_pretrained(base)
    hf.AutoConfig.from_pretrained(base, eos_token_id=tokenizer.eos_token_id).save_pretrained(base)
    tune(base, out := tmp_path / "out", "--steps", 1, "--length", 4, record={"text": "the rank"})
    assert tokenizer.eos_token_id in load(out).generation_config.eos_token_id


@pytest.mark.slow
def test_a_multimodal_model_keeps_its_class_and_its_adapters_fit_it(tmp_path):
    base, full, first, second = (tmp_path / x for x in ("base", "full", "first", "second"))
    (tokenizer := chat_tokenizer()).save_pretrained(base)
    whole = type(save_multimodal("qwen3_5", base, len(tokenizer)))
    tune(base, full, "--steps", 1)
    before, after = (load_file(x / "model.safetensors") for x in (base, full))
    assert {key for key in before if torch.equal(before[key], after[key])} == {
        key for key in after if "visual" in key
    }
    assert tokenizer.eos_token_id in load(full).generation_config.eos_token_id

    assert f"adapters on {whole.__name__}" in tune(base, first, "--steps", 2, "--lr", 0.1, "--lora")
    tune(first, second, "--steps", 1, "--lr", 0)
    ids = torch.arange(5)[None]
    ours = peft.PeftModel.from_pretrained(whole.from_pretrained(base), first)(ids).logits
    again = peft.AutoPeftModelForCausalLM.from_pretrained(second)(input_ids=ids).logits
    torch.testing.assert_close(again, ours)
    assert not torch.allclose(ours, load(base)(ids).logits, atol=1e-2)


def training_the_tower(mesh, *words):
    with mock.patch.object(models, "_beside_language_model", lambda _: []):
        return on_rank(mesh, *words)


@pytest.mark.slow
@pytest.mark.parametrize("first", [on_rank, training_the_tower])
def test_weight_decay_spares_a_vision_tower_even_if_the_checkpoint_holds_it(first, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    (tokenizer := chat_tokenizer()).save_pretrained(base)
    save_multimodal("gemma3", base, len(tokenizer))
    before = load_file(base / "model.safetensors")

    def unchanged():
        after = load_file(out / "model.safetensors")
        return {key for key in before if torch.equal(before[key], after[key])}

    tower = {key for key in before if "language_model" not in key}
    tune(base, out, "--steps", 1, "--lr", 0.1, body=first)
    assert tower and (unchanged() == tower) == (first is on_rank)
    assert "after step 1" in tune(base, out, "--steps", 2, "--lr", 0.1, "--resume")
    assert unchanged() == tower
