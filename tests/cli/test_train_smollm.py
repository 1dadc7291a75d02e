"""Fine-tuning a real model, which is downloaded, beside FSDP2."""

import json

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fshard.cli.train import dataloader
from fshard.cli.train.dataset import read_documents

from support import pool
from support.training import FSHARD, command, plain_losses, rows_of

pytestmark = pytest.mark.long
NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS, RATE = 3, 1e-4


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def with_fsdp2(mesh, steps, probe):
    """This rank's losses, and the trained model's logits."""
    model, ranks = load(NAME), init_device_mesh("cpu", (mesh.size,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=ranks)
    own = [rows.chunk(mesh.size)[mesh.rank] for rows in steps]
    losses = plain_losses(lambda x: model(x).logits, model.parameters(), own, [RATE] * STEPS)
    with torch.no_grad():
        return losses, model(probe).logits


def test_losses_follow_fsdp2_and_transformers_gives_its_logits_from_the_export(tmp_path):
    texts = read_documents(None)[:4]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    status, output = command(
        *(*FSHARD, "train", "--model", NAME, "--data", tmp_path / "data.jsonl", "--sample", 0),
        *("--steps", STEPS, "--batch", 2, "--length", 32, "--lr", RATE, "--warmup", 0),
        *("--out", tmp_path / "out", "--metrics", tmp_path / "metrics"),
    )
    assert status == 0, output

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = [token for x in texts for token in [*tokenizer.encode(x), tokenizer.eos_token_id]]
    corpus = dataloader.cut(torch.tensor(tokens), 32)
    steps = [dataloader.batch_at(corpus, 2, 0, step) for step in range(1, STEPS + 1)]
    probe = corpus.held_out[:1]
    (first, logits), (second, _) = pool.run(2, with_fsdp2, steps, probe)
    theirs = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    ours = [row["loss"] for row in rows_of(tmp_path / "metrics")]
    with torch.no_grad():
        gap, moved = (
            (load(x)(probe).logits - logits).abs().max() for x in (tmp_path / "out", NAME)
        )
    print(f"fshard {ours}\nFSDP2  {theirs}\nlogits differ by {gap:.1e}, and moved by {moved:.1e}")
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert gap < 2e-3 and moved > 0.5
