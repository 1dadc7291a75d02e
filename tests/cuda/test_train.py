"""What `fshard train` asks of a GPU and of pinned memory."""

import gc
from unittest import mock

import pytest
import torch
import transformers as hf

import fshard
from fshard.checkpoint.save import snapshot
from fshard.cli.train import models, ranks
from fshard.cli.train.data.batches import Batch
from fshard.cli.train.models import LanguageModel
from fshard.cli.train.trainer import Trainer
from fshard.distributed import host_memory
from fshard.sharding import pytree

from support.null_device import log
from support.training import SHORT, on_rank, parse, save_tiny_llama

LENGTH = 128
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "vocab_size": 512}
# Its layers have the shapes of Qwen2.5-7B's, which are just above powers of two.
WIDE = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
WIDE |= {"num_key_value_heads": 4, "vocab_size": 1024}


@pytest.fixture(autouse=True)
def ranks_that_agree():
    """This is the only process, and the device computes no maximum."""
    with mock.patch.multiple(
        ranks,
        maximum=lambda mesh, *numbers: list(numbers),
        gather=lambda mesh, value: [value] * mesh.size,
        broadcast=lambda mesh, value: value,
    ):
        yield


def stepping(mesh, config, *flags, packed=False):
    """A function that takes a step, and returns the state."""
    settings = parse("--batch", 16, "--length", LENGTH, *flags)
    with torch.device("cuda"):
        apply, params, _, buffers = fshard.from_module(
            hf.AutoModelForCausalLM.from_config(config).eval()
        )
    forward = models._forward(apply, buffers, 0.0)
    model = LanguageModel("", config.vocab_size, forward, forward, None, takes_positions=True)
    trainer = Trainer(model, settings, mesh, say=pytest.fail)
    state = trainer.start(fshard.shard(params, mesh), {})
    ids = torch.zeros(settings.batch, LENGTH, dtype=torch.long)
    batch = Batch(ids, ids, (torch.arange(LENGTH) % 32).expand_as(ids) if packed else None)

    def step():
        nonlocal state
        state, _ = trainer.step(state, batch)
        return state

    return step


@pytest.mark.parametrize(
    ("packed", "flags"),
    [
        (False, ""),
        (True, ""),
        (False, "--microbatches 2"),
        (True, "--microbatches 2 --clip 0"),
        (True, "--compile"),
        (False, "--compile --microbatches 2"),
        (True, "--precision fp16"),
        (True, "--memory 1GiB"),
    ],
)
def test_a_step_waits_for_its_loss_and_its_packed_masks_and_pins_nothing(packed, flags, mesh):
    config = hf.LlamaConfig(num_hidden_layers=1, **SMALL)
    step = stepping(mesh, config, "--precision", "bf16", *flags.split(), packed=packed)
    step(), step()
    with log.logged() as calls:
        step(), step(), step()
    masks = (2 if "--microbatches" in flags else 1) if packed else 0
    assert len(calls.names("wait")) == 3 * (1 + masks) and not calls.names("pin")
    assert any("triton" in name for name in calls.names("launch")) == ("--compile" in flags)


@pytest.fixture
def pinned_since():
    """Gives the bytes pinned in this test, which finds no free blocks of an earlier one."""
    gc.collect()
    host_memory._free.clear()
    before = log.pinned_bytes.value
    return lambda: log.pinned_bytes.value - before


def shard_bytes(tree):
    return sum(x.local.nbytes for x in pytree.leaves(tree) if isinstance(x, fshard.Sharded))


def test_offloaded_shards_pin_little_more_than_their_size_and_only_at_first(mesh, pinned_since):
    config = hf.Qwen2Config(num_hidden_layers=1, **WIDE)
    step = stepping(mesh, config, "--precision", "bf16", "--offload", "host")
    params = step().params
    assert all(x.local.is_pinned() for x in params.values())
    needed = 4 * shard_bytes(params)  # With their gradients and two moments.
    del params
    step()
    with log.logged() as ours:
        step(), step()
    assert needed <= pinned_since() <= 1.1 * needed and not ours.names("pin")

    with mock.patch.object(host_memory, "SMALL", 2**40):
        step = stepping(mesh, config, "--precision", "bf16", "--offload", "host")
        step(), step()
        with log.logged() as torchs:
            step(), step()
    assert len(ours.names("wait")) == len(torchs.names("wait"))


def test_background_saves_share_one_copy_of_the_state_and_never_wait(mesh, pinned_since):
    step = stepping(mesh, hf.Qwen2Config(num_hidden_layers=1, **WIDE), "--precision", "bf16")
    for _ in range(3):
        state = step()
        with log.logged() as calls:
            copies = snapshot(dict(pytree.items(state)))
        assert not calls.names("wait") and all(x.is_pinned() for x in copies().values())
        del copies
        assert shard_bytes(state) <= pinned_since() <= 1.1 * shard_bytes(state)


def test_a_compiled_fine_tuning_launches_triton_kernels_and_exports(mesh, tmp_path):
    flags = ["--model", save_tiny_llama(tmp_path / "in"), "--out", tmp_path / "out"]
    flags += ["--batch", 8, "--steps", 3, "--precision", "bf16", "--compile"]
    log.fill.value = 1  # So that the weights read as finite.
    try:
        with log.logged() as calls:
            status, output = on_rank(mesh, *SHORT, *flags)
    finally:
        log.fill.value = 0
    assert status == 0 and "8 on cuda" in output and "no plan" not in output
    assert any("triton" in name for name in calls.names("launch"))
    assert (tmp_path / "out" / "model.safetensors").exists()
