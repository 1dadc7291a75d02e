"""`fshard train` on conversations, against plain PyTorch on each conversation alone."""

import json
import random
import re
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fshard.cli.train import trainer

from support.chat_templates import FAMILIES, tokenizer_with
from support.train_data import (
    answer_losses,
    chat_tokenizer,
    chatml,
    in_order,
    packed_batches,
    plain_steps,
    windows,
    write_records,
)
from support.training import TINY, on_pool, on_rank
from support.versions import OLD_TRANSFORMERS

LENGTH, BATCH, STEPS = 48, 5, 4
FLAGS = ["--length", LENGTH, "--batch", BATCH, "--steps", STEPS, "--lr", 0.01, "--warmup", 0]
RATES = [0.01] * STEPS
TOKENIZER = chat_tokenizer()
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(TOKENIZER)}
load = transformers.AutoModelForCausalLM.from_pretrained


def conversation(seed):
    draw = random.Random(seed)
    words = ["rank", "shard", "step", "saves", "gathers", "loads"]
    return [
        {"role": role, "content": " ".join(["the", *draw.choices(words, k=draw.randrange(5))])}
        for role in ["user", "assistant"] * draw.choice([1, 1, 2])
    ]


MESSAGES = [conversation(seed) for seed in range(40)]
CHATS = [chatml(TOKENIZER.encode, messages) for messages in MESSAGES]


def save(folder, config):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    write_records(folder / "chats.jsonl", ({"messages": x} for x in MESSAGES))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base"), transformers.LlamaConfig(**SIZES))


def tune(folder, metrics, *words, world=2, **options):
    data = ["--model", folder, "--data", folder / "chats.jsonl", "--sample", 0]
    return on_pool(world, metrics, *data, *FLAGS, *words, **options)


def held_out_loss(result):
    return float(re.search(r"held out +loss (\S+)", result.output)[1])


def follow(model, batches):
    return plain_steps(model, [lambda x=x: answer_losses(model, x).mean() for x in batches], RATES)


@pytest.fixture(scope="module")
def plain(base):
    """The trained model, and its losses."""
    batches = packed_batches(CHATS[:-2], LENGTH, BATCH, STEPS)
    assert min(map(len, batches)) > BATCH
    return (model := load(base)), follow(model, batches)


def test_losses_resuming_and_the_export_are_those_of_each_conversation_alone(base, plain, tmp_path):
    model, expected = plain
    whole = tune(base, tmp_path / "whole", "--out", tmp_path / "a", "--sample", 2)
    assert whole.status == 0 and whole.losses == pytest.approx(expected, rel=1e-5)
    assert held_out_loss(whole) == pytest.approx(
        answer_losses(model, CHATS[-2:]).mean().item(), abs=1e-4
    )
    assert re.search(r"sample +<\|im_start\|>user\n.*\n +<\|im_start\|>assistant\n", whole.output)

    for steps in (2, STEPS):
        stop = ["--steps", steps, "--out", tmp_path / "b", "--resume"]
        resumed = tune(base, tmp_path / "metrics", *stop)
    assert "after step 2" in resumed.output and resumed.losses == whole.losses
    assert len({(tmp_path / x / "model.safetensors").read_bytes() for x in "ab"}) == 1

    probe = torch.tensor([CHATS[0][0]])
    torch.testing.assert_close(
        load(tmp_path / "b")(probe).logits, model(probe).logits, atol=1e-4, rtol=0
    )
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "b")
    assert exported.chat_template == TOKENIZER.chat_template


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "flags", "tolerance"),
    [
        (2, "--microbatches 2", 1e-5),
        (2, "--tensor-parallel 2", 1e-5),
        (4, "--tensor-parallel 2 --microbatches 2 --remat", 1e-5),
        ("sim 2", "--tensor-parallel 2 --sample 2", 1e-5),
        ("sim 2", "--microbatches 2", 1e-5),
        (3, "--remat --offload host", 1e-5),
        (1, "--microbatches 3 --precision bf16", 2e-3),
        ("sim 2", "--offload host --precision bf16", 2e-3),
    ],
)
def test_every_token_counts_alike_however_the_batch_is_split(
    world, flags, tolerance, base, plain, tmp_path
):
    result = tune(base, tmp_path / "metrics", *flags.split(), world=world)
    assert result.status == 0 and "no plan" not in result.output
    assert result.losses == pytest.approx(plain[1], rel=tolerance)
    held_out = answer_losses(plain[0], CHATS[-2:]).mean().item()
    assert held_out_loss(result) == pytest.approx(held_out, rel=max(tolerance, 1e-4))


@pytest.mark.slow
def test_a_tensor_parallel_run_with_dropout_exports_and_resumes_without_the_axis(base, tmp_path):
    flags = ["--out", tmp_path / "out", "--resume", "--dropout", 0.1]
    split = tune(base, tmp_path / "metrics", *flags, "--tensor-parallel", 2)
    assert split.status == 0 and "tensor parallel over 2" in split.output
    held_out = answer_losses(load(tmp_path / "out"), CHATS[-2:]).mean().item()
    assert held_out_loss(split) == pytest.approx(held_out, abs=1e-4)
    assert held_out_loss(tune(base, tmp_path / "metrics", *flags)) == pytest.approx(
        held_out, abs=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-parallel 3", "--tensor-parallel 3 needs a multiple of 3 ranks, and there are 2"),
        ("--expert-parallel 2", "equal shares of --batch 5. Pass a multiple of 2"),
        ("--expert-parallel 2 --batch 4", "Do without expert parallelism"),
    ],
)
def test_axes_that_do_not_fit_are_refused(flags, message, base, tmp_path):
    assert message in tune(base, tmp_path / "metrics", *flags.split()).status


def chunked_on_rank(mesh, *words):
    """As `on_rank`, and the output names each function whose plan has the loss in chunks."""

    def call(self, jitted, *args):
        if "loss_chunks" in json.loads(jitted.plan(*args).to_json()) and mesh.rank == 0:
            print(f"chunked {jitted.__name__}")
        return real(self, jitted, *args)

    real = trainer.JitOrLazy.__call__
    with mock.patch.object(trainer.JitOrLazy, "__call__", call):
        return on_rank(mesh, *words)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--microbatches 2 --memory 1GB"])
def test_the_loss_over_a_large_vocabulary_runs_in_chunks(flags, tmp_path):
    save(tmp_path, transformers.LlamaConfig(**SIZES | {"vocab_size": 8192}))
    words = ["--length", 256, "--batch", 8, "--steps", 1, *flags.split()]
    result = tune(tmp_path, tmp_path / "metrics", *words, body=chunked_on_rank)
    assert "chunked _gradient" in result.output and "chunked _summed_loss" in result.output
    (chats,) = packed_batches(CHATS[:-2], 256, 8, 1)
    expected = answer_losses(load(tmp_path), chats).mean().item()
    assert result.losses == pytest.approx([expected], rel=1e-5)


@pytest.mark.slow
def test_adapters_go_on_training_from_their_folder(base, tmp_path):
    first = tune(base, tmp_path / "metrics", "--lora", 2, "--out", tmp_path / "a")
    again = ["--model", tmp_path / "a", "--out", tmp_path / "b"]
    assert "Leave out --lora" in tune(base, tmp_path / "second", *again, "--lora", 2).status
    second = tune(base, tmp_path / "second", *again)
    model = peft.PeftModel.from_pretrained(load(base), tmp_path / "a", is_trainable=True)
    expected = follow(model, packed_batches(CHATS[:-2], LENGTH, BATCH, STEPS))
    assert first.losses != second.losses == pytest.approx(expected, rel=1e-5)
    exported = peft.PeftModel.from_pretrained(load(base), tmp_path / "b")
    assert held_out_loss(second) == pytest.approx(
        answer_losses(exported, CHATS[-2:]).mean().item(), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        transformers.Lfm2Config(layer_types=["conv", "full_attention"], **SIZES),
        transformers.BloomConfig(vocab_size=len(TOKENIZER), hidden_size=16, n_head=2),
    ],
    ids=["a convolution", "no positions"],
)
def test_a_model_that_would_mix_conversations_gets_one_in_each_row(config, tmp_path):
    result = tune(save(tmp_path, config), tmp_path / "metrics")
    assert result.status == 0 and "each has a row" in result.output
    batches = [[CHATS[i] for i in some] for some in in_order(torch.arange(38), BATCH, STEPS)]
    assert result.losses == pytest.approx(follow(load(tmp_path), batches), rel=1e-5)


def experts(folder):
    config = transformers.MixtralConfig(num_local_experts=4, router_aux_loss_coef=0.5, **SIZES)
    return save(folder, config)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--expert-parallel 2", "", "--remat"])
def test_a_mixture_of_experts_has_the_loss_that_transformers_gives_it(flags, tmp_path):
    text = "the rank saves the shard, and gathers a step\n" * 40
    (experts(tmp_path) / "a.txt").write_text(text)
    words = ["--data", tmp_path / "a.txt", "--batch", 4, *flags.split()]
    result = tune(tmp_path, tmp_path / "metrics", *words)
    assert result.status == 0 and (OLD_TRANSFORMERS or "no plan" not in result.output)

    def own(rows):
        inputs, targets = rows[:, :-1], rows[:, 1:].contiguous()
        return model(inputs, labels=inputs, shift_labels=targets, output_router_logits=True).loss

    model = load(tmp_path)
    batches = in_order(windows([*TOKENIZER.encode(text), 1], LENGTH)[0], 4, STEPS)
    steps = [lambda x=x: sum(map(own, x.chunk(2))) / 2 for x in batches]
    assert result.losses == pytest.approx(plain_steps(model, steps, RATES), rel=1e-5)


@pytest.mark.slow
def test_a_run_that_began_without_its_router_loss_resumes_with_it_and_says_so(tmp_path):
    flags = ["--out", tmp_path / "out", "--resume", "--steps"]
    assert "began without" not in tune(experts(tmp_path), tmp_path / "metrics", *flags, 1).output
    record = json.loads((path := tmp_path / "out" / "run.json").read_text())
    del record["version"], record["logs"]
    path.write_text(json.dumps(record))
    result = tune(tmp_path, tmp_path / "metrics", *flags, 2)
    assert result.output.count("began without its router loss") == 1 and len(result.rows) == 2


@pytest.mark.slow
def test_a_run_says_once_that_its_tokens_have_changed_and_an_old_one_may_lose_words(base, tmp_path):
    def resume(steps):
        return tune(folder, tmp_path / "metrics", "--out", out, "--resume", "--steps", steps)

    folder, out = shutil.copytree(base, tmp_path / "model"), tmp_path / "out"
    assert "have changed" not in resume(1).output
    record = json.loads((out / "run.json").read_text())
    template = TOKENIZER.chat_template.replace("in messages", "in messages if m.role != 'user'")
    (folder / "chat_template.jinja").write_text(template)
    assert "would leave out words of message 1" in resume(1).status
    del record["the tokens' checksum"]
    (out / "run.json").write_text(json.dumps(record | {"version": 2}))
    results = [resume(1), resume(1)]
    assert [(x.status, x.output.count("tokens have changed")) for x in results] == [(0, 1), (0, 0)]
    shutil.copy(base / "chat_template.jinja", folder)
    assert resume(1).output.count("tokens have changed") == 1


@pytest.mark.slow
def test_a_turn_ends_with_a_token_at_which_the_models_generation_config_stops(tmp_path):
    family = FAMILIES["glm"]
    tokenizer = tokenizer_with(family.template)
    save(tmp_path, transformers.LlamaConfig(**SIZES | {"vocab_size": len(tokenizer)}))
    tokenizer.save_pretrained(tmp_path)
    stops = tokenizer.convert_tokens_to_ids(list(family.known))
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(tmp_path)
    write_records(tmp_path / "chats.jsonl", [{"instruction": "the", "output": "rank"}] * 2)
    prompt, answer = map(tokenizer.encode, ["<user>the<bot><think>", "</think>rank<user>"])
    chat = prompt + answer, [False] * len(prompt) + [True] * len(answer)
    expected = answer_losses(load(tmp_path), [chat]).mean().item()
    result = tune(tmp_path, tmp_path / "metrics", "--steps", 1)
    assert result.losses == pytest.approx([expected], rel=1e-5)


@pytest.mark.slow
def test_a_dense_model_of_a_family_of_mixtures_has_no_router_loss(tmp_path):
    config = transformers.Qwen3MoeConfig(mlp_only_layers=[0, 1], router_aux_loss_coef=0.5, **SIZES)
    result = tune(save(tmp_path, config), tmp_path / "metrics")
    expected = follow(load(tmp_path), packed_batches(CHATS[:-2], LENGTH, BATCH, STEPS))
    assert result.losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_router_sees_no_padding(tmp_path):
    tokens, _ = chat = CHATS[0]
    write_records(experts(tmp_path) / "chats.jsonl", [{"messages": MESSAGES[0]}] * 2)
    result = tune(tmp_path, tmp_path / "metrics", "--length", 3 * len(tokens), "--steps", 1)
    model = load(tmp_path)
    router = model(torch.tensor([tokens]), output_router_logits=True).aux_loss
    expected = answer_losses(model, [chat]).mean() + 0.5 * router
    assert result.losses == pytest.approx([expected.item()], rel=1e-5)


@pytest.mark.slow
def test_eval_data_is_evaluated_whole_and_logged_with_each_step_once(base, tmp_path):
    others = [conversation(seed)[:2] for seed in range(100, 180)]
    pairs = ({"prompt": a["content"], "completion": b["content"]} for a, b in others)
    flags = ["--eval-data", write_records(tmp_path / "eval.jsonl", pairs), "--eval-every", 2]
    flags += ["--tensorboard", tmp_path / "logs", "--out", tmp_path / "out", "--resume"]
    assert (
        tune(
            base, tmp_path / "metrics", *flags, "--steps", 3, "--save-every", 2, "--keep", 2
        ).status
        == 0
    )
    shutil.rmtree(tmp_path / "out" / "checkpoint")
    (tmp_path / "out" / "checkpoint-2").rename(tmp_path / "out" / "checkpoint")
    result = tune(base, tmp_path / "metrics", *flags)
    assert "40 conversations" in result.output and "80 held out" in result.output

    model = load(base)
    expected = follow(model, packed_batches(CHATS, LENGTH, BATCH, STEPS))
    assert result.losses == pytest.approx(expected, rel=1e-5)
    evaluated = {row["step"]: row["eval_loss"] for row in result.rows if "eval_loss" in row}
    last = answer_losses(model, [chatml(TOKENIZER.encode, x) for x in others]).mean().item()
    assert list(evaluated) == [2, 4] and evaluated[4] == pytest.approx(last, rel=1e-5)

    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [(x.step, x.value) for x in logs.Scalars("train/loss")] == [*enumerate(result.losses, 1)]
    assert {x.step: x.value for x in logs.Scalars("eval/loss")} == pytest.approx(evaluated)
    refusal = tune(base, tmp_path / "metrics", "--out", tmp_path / "out", "--resume").status
    assert "--eval-data was given and is now unset" in refusal


@pytest.mark.slow
def test_by_default_every_conversation_is_whole_or_the_run_is_refused(tmp_path):
    def train(name, *words):
        flags = ["--model", tmp_path, "--data", tmp_path / "a.jsonl", "--sample", 0, "--steps", 1]
        return on_pool(2, tmp_path / name, *flags, "--batch", 2, *words)

    def pair(n):
        return [{"role": x, "content": "the" + " step" * n} for x in ("user", "assistant")]

    save(tmp_path, transformers.LlamaConfig(max_position_embeddings=200, **SIZES))
    write_records(tmp_path / "a.jsonl", ({"messages": pair(n)} for n in (60, 55, 1)))
    chats = [chatml(TOKENIZER.encode, pair(n)) for n in (60, 55)]
    result = train("whole")
    assert f"2 x {len(chats[0][0])} tokens" in result.output and "cut" not in result.output
    expected = answer_losses(load(tmp_path), chats).mean().item()
    assert result.losses == pytest.approx([expected], rel=1e-5)
    longer = write_records(tmp_path / "b.jsonl", [{"messages": pair(120)}])
    refusal = train("refused", "--eval-data", longer).status
    assert "1 of 4 conversations are longer than the 200" in refusal and "--length 200" in refusal


@pytest.mark.slow
def test_what_is_cut_or_left_out_is_counted(base, tmp_path):
    wordy = " ".join(["the", *["step"] * LENGTH])
    pairs = [("the", wordy), ("the", wordy), (wordy, "the"), ("the", " "), ("the", "the")]
    records = [{"prompt": a, "completion": b} for a, b in pairs] + [{"messages": MESSAGES[0][:1]}]
    data = ["--data", write_records(tmp_path / "a.jsonl", records), "--steps", 1]
    result = tune(base, tmp_path / "metrics", *data)
    assert "2 of 6 conversations have no assistant tokens" in result.output
    assert "3 of 6 conversations are longer than --length 48: 2 are cut, and 1 are" in result.output
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": wordy}]
    tokens, said = chatml(TOKENIZER.encode, messages)
    assert f"--length {len(tokens)} would hold the longest" in result.output
    expected = answer_losses(load(base), [(tokens[:LENGTH], said[:LENGTH])]).mean().item()
    assert result.losses == pytest.approx([expected], rel=1e-5)
    assert (
        "0 of 6 conversations have assistant"
        in tune(base, tmp_path / "m", *data, "--length", 4).status
    )


def test_conversations_need_a_template_and_their_own_kind_to_evaluate_on(base, tmp_path):
    metrics, bare = tmp_path / "metrics", shutil.copytree(base, tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    assert re.match(r"Line 1 of \S+ is a conv.*no chat template. Pass", tune(bare, metrics).status)
    assert "Pass --model" in on_pool(2, metrics, *TINY, "--data", base / "chats.jsonl").status
    assert "--eval-data plain text" in tune(base, metrics, "--eval-data", __file__).status
