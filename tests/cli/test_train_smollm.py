"""Fine-tuning real models, which are downloaded, beside FSDP2 and plain PyTorch."""

import filecmp
import json
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fshard

from support import pool
from support.train_data import (
    answer_losses,
    chatml,
    in_order,
    packed_batches,
    plain_steps,
    windows,
    write_records,
)
from support.training import FSHARD, command, plain_losses, rows_of

pytestmark = pytest.mark.long
NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS, RATE = 3, 1e-4


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def trained(out):
    """The checkpoint's float32 weights, of which the export is the rounding to the base's dtype."""
    model = load(out)
    exported = {name: x.detach() for name, x in model.named_parameters()}
    mesh = fshard.make_mesh(device="cpu")
    found = fshard.load(out / "checkpoint", {"params": exported}, mesh=mesh, strict=False)["params"]
    assert all(torch.equal(x, found[name].bfloat16().float()) for name, x in exported.items())
    model.load_state_dict(found, strict=False)
    return model


def with_fsdp2(mesh, steps, probe):
    """This rank's losses, and the trained model's logits."""
    model, ranks = load(NAME), init_device_mesh("cpu", (mesh.size,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=ranks)
    own = [rows.chunk(mesh.size)[mesh.rank] for rows in steps]
    losses = plain_losses(lambda x: model(x).logits, model.parameters(), own, [RATE] * STEPS)
    with torch.no_grad():
        return losses, model(probe).logits


def test_losses_and_logits_follow_fsdp2_and_the_export_is_in_the_bases_dtype(tmp_path):
    texts = list(topics.values())[:4]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    status, output = command(
        *(*FSHARD, "train", "--model", NAME, "--data", tmp_path / "data.jsonl", "--sample", 0),
        *("--steps", STEPS, "--batch", 2, "--length", 32, "--lr", RATE, "--warmup", 0),
        *("--out", tmp_path / "out", "--metrics", tmp_path / "metrics"),
    )
    assert status == 0, output

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = [token for x in texts for token in [*tokenizer.encode(x), tokenizer.eos_token_id]]
    training, held_out = windows(tokens, 32)
    steps, probe = in_order(training, 2, STEPS), held_out[:1]
    (first, logits), (second, _) = pool.run(2, with_fsdp2, steps, probe)
    theirs = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    ours = [row["loss"] for row in rows_of(tmp_path / "metrics")]
    with torch.no_grad():
        gap, moved = (
            (x(probe).logits - logits).abs().max() for x in (trained(tmp_path / "out"), load(NAME))
        )
    print(f"fshard {ours}\nFSDP2  {theirs}\nlogits differ by {gap:.1e}, and moved by {moved:.1e}")
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert gap < 2e-3 and moved > 0.5


def conversation(n):
    turns = [f"What is {n} times {n}?", f"{n} squared is {n * n}."]
    turns += ["And one more?", f"That makes {n * n + 1}, " + "arr, " * n + "matey."] * (n % 2)
    roles = ["system", "user", "assistant", "user", "assistant"]
    return [
        {"role": a, "content": b} for a, b in zip(roles, ["Be a pirate.", *turns], strict=False)
    ]


def test_chat_losses_are_those_of_each_conversation_alone_and_resume_bit_for_bit(tmp_path):
    name, length, messages = f"{NAME}-Instruct", 112, list(map(conversation, range(10)))
    data = write_records(tmp_path / "chats.jsonl", ({"messages": x} for x in messages))

    def run(folder, steps):
        status, output = command(
            *(*FSHARD, "train", "--model", name, "--data", data, "--sample", 0, "--ranks", 2),
            *("--steps", steps, "--batch", 2, "--length", length, "--lr", RATE, "--warmup", 0),
            *("--out", tmp_path / folder, "--metrics", tmp_path / folder / "metrics", "--resume"),
        )
        assert status == 0 and "unpacked" not in output and "no plan" not in output, output
        return [row["loss"] for row in rows_of(tmp_path / folder / "metrics")]

    ours = run("whole", STEPS)
    assert run("resumed", 1) == ours[:1] and run("resumed", STEPS) == ours
    assert filecmp.cmp(*(tmp_path / x / "model.safetensors" for x in ("whole", "resumed")), False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "resumed")
    chats = [chatml(tokenizer.encode, x) for x in messages]
    assert tokenizer.apply_chat_template(messages[1])["input_ids"][:-1] == chats[1][0]  # Its "\n".
    model, batches = load(name), packed_batches(chats[:-1], length, 2, STEPS)
    assert sum(map(len, batches)) > 2 * STEPS + 2  # Several rows are packed.
    steps = [lambda x=x: answer_losses(model, x).mean() for x in batches]
    theirs, probe = plain_steps(model, steps, [RATE] * STEPS), torch.tensor([chats[-1][0]])
    with torch.no_grad():
        logits = model(probe).logits
        gap, moved = (
            (x(probe).logits - logits).abs().max()
            for x in (trained(tmp_path / "resumed"), load(name))
        )
    print(f"fshard {ours}\nplain  {theirs}\nlogits differ by {gap:.1e}, and moved by {moved:.1e}")
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert gap < moved / 500 and moved > 0.5  # AdamW magnifies the rounding of small gradients.
