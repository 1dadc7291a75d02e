"""`fshard train --reproducible` ends with the same weights on any number of ranks."""

import pytest
import torch

from support.oracle import refused
from support.pool import long, slow
from support.training import FSHARD, SHORT, TINY, finish, on_pool, parse, save_tiny_llama, started

SAME = ["--reproducible", "--dropout", 0.1, "--clip", 0.5]


def trained(out, flags, *starts):
    """The losses and the exported weights, after starts that each name a world and a last step."""
    for world, steps in starts:
        words = *SAME, *flags, "--steps", steps, "--out", out, "--resume"
        result = on_pool(world, out.with_suffix(".jsonl"), *words)
        assert result.status == 0
    (weights,) = out.glob("*.safetensors")
    return [(row["loss"], row["grad_norm"]) for row in result.rows], weights.read_bytes()


@pytest.mark.parametrize(
    ("flags", "worlds"),
    [
        slow(["--microbatches", 4], (1, 3, 2)),
        long(["--precision", "bf16", "--remat", "--memory", "1GiB"], (1, 4, 3)),
        long(["--precision", "fp16", "--offload", "disk"], (1, 2, 3)),
        long(["--precision", "bf16", "--offload", "host"], ("sim 1", "sim 2", "sim 3")),
    ],
    ids=str,
)
def test_a_run_resumed_at_another_size_is_an_unbroken_one(tmp_path, flags, worlds):
    whole, before, after = worlds
    expected = trained(tmp_path / "whole", [*TINY, *flags], (whole, 4))
    assert trained(tmp_path / "parts", [*TINY, *flags], (before, 2), (after, 4)) == expected


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "worlds"), [(["--lora"], (1, 3)), (["--tensor-parallel", 2], (2, 4))], ids=str
)
def test_a_pretrained_model(tmp_path, flags, worlds):
    flags = [*SHORT, "--model", save_tiny_llama(tmp_path / "base"), "--lr", 0.01, *flags]
    first, second = (trained(tmp_path / f"on-{n}", flags, (n, 3)) for n in worlds)
    assert first == second


@pytest.mark.long
def test_the_command_itself_whose_ranks_share_out_the_cores(tmp_path):
    for ranks in (1, 2):
        words = *SAME, "--steps", 3, "--sample", 0, "--microbatches", 2, "--device", "cpu"
        words += "--ranks", ranks, "--out", tmp_path / str(ranks)
        with started("env", "-u", "OMP_NUM_THREADS", *FSHARD, "train", *words) as process:
            status, output = finish(process)
        assert status == 0, output
    assert len({x.read_bytes() for x in tmp_path.glob("*/model.safetensors")}) == 1


@pytest.mark.slow
def test_it_trains_as_without_the_flag_and_keeps_its_microbatches(tmp_path):
    words = *TINY, "--steps", 3, "--microbatches"
    expected = on_pool(1, tmp_path / "usual", *words, 1).losses
    flags = "--reproducible", "--resume", "--out", tmp_path / "run"
    result = on_pool(2, tmp_path / "ours", *words, 5, *flags)
    torch.testing.assert_close(result.losses, expected, rtol=1e-5, atol=0)
    assert "A multiple of 2" in result.output
    changed = on_pool(2, tmp_path / "ours", *words, 2, *flags).status
    assert "was on with --microbatches 5 and is now on with --microbatches 2" in changed
    assert "too few rows" in on_pool(2, tmp_path / "ours", *words, 7, *flags).status


def test_its_flags():
    lines = [[], ["--reproducible"], ["--reproducible", "--batch", 3]]
    assert [parse(*words).microbatches for words in lines] == [1, 8, 3]
    with refused("Leave out --compile or --reproducible"):
        parse("--reproducible", "--compile")
