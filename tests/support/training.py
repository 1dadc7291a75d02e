"""Ways to run `fshard train` in tests: on the pool's ranks, and as the command itself."""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import fshard
from fshard.cli import llama
from fshard.cli.train import command as train
from fshard.cli.train import run, run_dir
from fshard.distributed.agreement.consistency import all_gather_json

from support import pool

ROOT = Path(__file__).parents[2]
FSHARD = [sys.executable, "-m", "fshard"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SHORT = ["--length", "16", "--batch", "6", "--warmup", "2", "--sample", "0"]
TINY = [*SHORT, "--width", "16", "--layers", "1", "--heads", "2"]


class Result(NamedTuple):
    """`status` is what every rank returned, or the message that every rank raised."""

    status: int | str
    output: str
    rows: list[dict]

    @property
    def losses(self):
        return [row["loss"] for row in self.rows]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def parse(*words):
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    return train.settings_from(parser.parse_args(list(map(str, words))))


def on_rank(mesh, *words, runs=None):
    """A run with no --out goes in `runs`, or else in a folder that is then removed."""
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        scratch = all_gather_json(mesh, stack.enter_context(tempfile.TemporaryDirectory()))[0]
        stack.enter_context(mock.patch.object(run_dir, "RUNS", Path(runs or scratch)))
        try:
            status = run.train(mesh, parse(*words))
        except fshard.FshardError as error:
            status = str(error).removeprefix("Rank 0 failed: ")
    return status, output.getvalue()


def on_pool(world, metrics, *words, body=on_rank):
    statuses, outputs = zip(*pool.run(world, body, *words, "--metrics", metrics), strict=True)
    assert len(set(statuses)) == 1, statuses
    assert not any(outputs[1:])
    return Result(statuses[0], outputs[0], rows_of(metrics))


def rows_of(metrics):
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return list(map(json.loads, lines))


@contextlib.contextmanager
def started(*words, **environment):
    """A running command, with stdout and stderr joined, that does not outlive the block."""
    process = subprocess.Popen(
        list(map(str, words)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **environment},
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()  # Both launchers pass this on to their ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def finish(process):
    output, _ = process.communicate(timeout=pool.PATIENCE)
    return process.returncode, output


def command(*words):
    with started(*words) as process:
        return finish(process)


def wait_for_step(process, metrics, step):
    deadline = time.monotonic() + pool.PATIENCE
    while len(rows_of(metrics)) < step:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def save_tiny_llama(folder):
    """A model with grouped heads, and a tokenizer that gives each byte a token."""
    import tokenizers  # Slow, and every launched rank imports this module.
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 256}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def first_weights(config):
    """The built-in decoder's, in full."""
    return fshard.gather(llama.init(config, fshard.make_mesh(device="cpu")))


def plain_losses(logits, parameters, batches, rates):
    """The command's recipe, by `torch.optim`. A rate of `None` skips its step."""
    parameters = [x for x in parameters if x.requires_grad]
    adamw, losses = torch.optim.AdamW(parameters, betas=(0.9, 0.95)), []
    for rows, rate in zip(batches, rates, strict=True):
        flat = logits(rows[:, :-1]).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(flat, rows[:, 1:].flatten())
        losses.append(loss.item())
        if rate is not None:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            adamw.param_groups[0]["lr"] = rate
            adamw.step()
            adamw.zero_grad()
    return losses
