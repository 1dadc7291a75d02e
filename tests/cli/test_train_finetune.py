"""`fshard train --model`, on a tiny GPT-2 whose config asks for dropout."""

import json
import shutil
import sys
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers

import fshard
from fshard.cli.train import models

from support.pool import slow, slow_except
from support.train_data import in_order, windows
from support.training import SHORT, on_pool, on_rank, parse, plain_losses

WORDS = ["<end>", *["the", "a", "rank", "shard", "step", "saves", "gathers", "loads"]]
TEXTS = [" ".join(WORDS[1 + i * j % 8] for j in range(9 + i % 5)) for i in range(60)]
FLAGS = [*SHORT, "--lr", 0.01, "--steps", 4]
TOKENS = [WORDS.index(word) for text in TEXTS for word in [*text.split(), "<end>"]]
ROWS = in_order(windows(TOKENS, 16)[0], 6, 4)
RATES = [5e-3, *[0.01] * 3]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return folder


def tune(folder, metrics, *words, **options):
    data = ["--model", folder, "--data", folder / "data.jsonl"]
    return on_pool(2, metrics, *data, *FLAGS, *words, **options)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("lora", slow_except([False, True], True))
def test_losses_and_the_exported_model_are_those_of_plain_training(lora, base, tmp_path):
    flags = ["--lora", 2, "--remat"] if lora else ["--sample", 5]
    result = tune(base, tmp_path / "metrics", "--out", tmp_path / "out", *flags)
    assert result.status == 0

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(base)
    if lora:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
        model = peft.get_peft_model(model, config).eval()
    expected = plain_losses(lambda x: model(x).logits, model.parameters(), ROWS, RATES)
    assert result.losses == pytest.approx(expected, rel=1e-5)

    out = tmp_path / "out"
    exported = peft.PeftModel.from_pretrained(load(base), out) if lora else load(out)
    probe = ROWS[0][:, :-1]
    torch.testing.assert_close(exported(probe).logits, model(probe).logits, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(out)("a rank")["input_ids"] == [2, 3]


@pytest.mark.parametrize("flags", ["", slow("--remat --microbatches 3 --offload host")])
def test_a_model_that_jit_refuses_trains_lazily_and_says_so_once(flags, base, tmp_path):
    shutil.copytree(base, folder := tmp_path / "dynamic")
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, rope_parameters=rope, **sizes
    )
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    result = tune(folder, tmp_path / "metrics", "--sample", 3, *flags.split())
    assert result.status == 0 and " ".join(result.output.split()).count("lazy gathering") == 1
    expected = plain_losses(lambda x: model(x).logits, model.parameters(), ROWS, RATES)
    assert result.losses == pytest.approx(expected, rel=1e-5)
    assert "Leave out --memory" in tune(folder, tmp_path / "other", "--memory", "1GB").status


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora --precision bf16"])
def test_a_fine_tuning_with_dropout_resumes_bit_identically(flags, base, tmp_path):
    dropping = [*flags.split(), "--dropout", 0.3]
    whole = tune(base, tmp_path / "whole", *dropping)
    assert whole.losses != tune(base, tmp_path / "none", *flags.split()).losses
    for steps in (2, 4):
        stop = ["--steps", steps, "--out", tmp_path / "out", "--resume"]
        resumed = tune(base, tmp_path / "metrics", *dropping, *stop)
    assert "after step 2" in resumed.output and resumed.losses == whole.losses


@pytest.mark.slow
def test_adapters_resume_at_any_world_size_but_not_on_other_weights(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    flags = ["--model", folder, "--data", base / "data.jsonl", *FLAGS, "--lora", 2]
    flags += ["--out", tmp_path / "out", "--resume", "--steps"]
    assert [on_pool(n, tmp_path / "metrics", *flags, n).status for n in (2, 3)] == [0, 0]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.transformer.ln_f.bias.data[3] = 0.5
    model.save_pretrained(folder)
    assert "have changed since the run" in on_pool(2, tmp_path / "metrics", *flags, 4).status


@pytest.mark.slow
def test_a_base_in_4_bits_trains_resumes_and_exports_as_in_peft(base, tmp_path):
    flags = ["--model", base, "--data", base / "data.jsonl", *FLAGS, "--out", tmp_path / "out"]
    metrics, qlora = tmp_path / "metrics", ["--lora", 2, "--quantize", "nf4", "--resume"]
    assert "Add --lora" in on_pool(2, metrics, *flags, "--quantize", "nf4").status
    assert on_pool(3, metrics, *flags, *qlora, "--steps", 2).status == 0
    assert "--quantize was nf4" in on_pool(2, metrics, *flags, "--lora", 2, "--resume").status
    result = on_pool(2, metrics, *flags, *qlora)

    def in_4_bits():
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4)
        for layer in model.modules():  # In eval mode it would repack itself for a bfloat16 kernel.
            layer.support_avx512bf16_for_cpu = False
        return model

    model = in_4_bits()
    model.save_pretrained(stored := tmp_path / "stored")
    assert f"{model.num_parameters():,} frozen" in " ".join(result.output.split())
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    model = peft.get_peft_model(model, config).eval()
    trained = [x for x in model.parameters() if x.requires_grad]
    expected = plain_losses(lambda x: model(x).logits, trained, ROWS, RATES)
    assert result.losses == pytest.approx(expected, rel=1e-5)
    exported, probe = peft.PeftModel.from_pretrained(in_4_bits(), tmp_path / "out"), ROWS[0][:, :-1]
    torch.testing.assert_close(exported(probe).logits, model(probe).logits, atol=1e-4, rtol=0)

    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(stored)
    more = ["--model", stored, "--out", tmp_path / "again", "--lora", 2, "--precision", "bf16"]
    again = on_pool(2, tmp_path / "more", *flags, *more, "--microbatches", 2, "--steps", 2)
    assert again.losses == pytest.approx(expected[:2], rel=1e-2)


def test_a_model_with_dropout_is_loaded_once_and_evaluated_without_it(base):
    mesh = fshard.make_mesh(device="cpu")
    settings = parse("--model", base, *SHORT, "--dropout", 0.5)
    with mock.patch.object(fshard, "from_pretrained", wraps=fshard.from_pretrained) as load:
        model, params, _ = models.pretrained(
            models.read_model_files(settings, mesh), settings, mesh
        )
    assert load.call_count == 1
    arguments = fshard.gather(params), {}, ROWS[0][:, :-1], None
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)(arguments[2]).logits
    torch.testing.assert_close(model.evaluating(*arguments)[0], plain)
    assert not torch.allclose(model.training(*arguments)[0], plain)


def test_a_model_that_does_not_fit_is_refused(base, tmp_path):
    metrics, other = tmp_path / "metrics", shutil.copytree(base, tmp_path / "other")
    assert "Pass --length 16 or less" in tune(base, metrics, "--length", 17).status
    assert "is not a folder, nor a model" in tune(base, metrics, "--model", other / "no").status
    for path in other.glob("tokenizer*"):
        path.unlink()
    assert "Save the model's tokenizer" in tune(other, metrics).status
    for config in (transformers.BertConfig(), transformers.T5Config()):
        config.save_pretrained(other)
        assert "not a causal language model" in tune(other, metrics).status


def without_transformers(mesh, *words):
    with mock.patch.dict(sys.modules, transformers=None):
        return on_rank(mesh, *words)


def test_a_missing_extra_is_named(base, tmp_path):
    assert ".[hf]" in tune(base, tmp_path / "metrics", body=without_transformers).status
