"""`fshard train` when it is resumed, terminated or killed, and when it diverges."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import fshard
from fshard.checkpoint import save as save_module
from fshard.cli import llama
from fshard.cli.train import run as run_module
from fshard.cli.train import trainer as step
from fshard.cli.train.run_dir import Saver
from fshard.sharding import pytree

from support.pool import long, slow
from support.training import (
    FSHARD,
    TINY,
    TORCHRUN,
    command,
    finish,
    first_weights,
    on_pool,
    on_rank,
    rows_of,
    started,
    wait_for_step,
)

DROPPING = [*TINY, "--dropout", 0.2, "--steps", 8]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return on_pool(2, out / "metrics", *DROPPING, "--out", out), out


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def signalling_the_last_rank(mesh, number, at, *words):
    def take_step(run, state, step, heard):
        if step == at and mesh.rank == mesh.size - 1:
            signal.raise_signal(number)
        return real(run, state, step, heard)

    real = run_module._take_step
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    with mock.patch.object(run_module, "_take_step", take_step):
        return on_rank(mesh, *words)


@pytest.mark.parametrize("blow", [signal.SIGTERM, slow(signal.SIGINT)])
def test_a_signal_to_one_rank_saves_and_the_resumed_run_is_bit_identical(blow, unbroken, tmp_path):
    flags = [*DROPPING, "--out", tmp_path / "run", "--resume"]
    stopped = on_pool(2, tmp_path / "metrics", blow, 3, *flags, body=signalling_the_last_rank)
    assert stopped.status == 128 + blow and len(stopped.rows) == 3
    assert "no checkpoint yet" in stopped.output and f"{blow.name} after step 3" in stopped.output
    resumed = on_pool(2, tmp_path / "metrics", *flags)
    assert resumed.rows[:3] == stopped.rows  # Their speeds too: they were not run again.
    assert resumed.losses == unbroken[0].losses
    ours, theirs = (x / "model.safetensors" for x in (tmp_path / "run", unbroken[1]))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
def test_a_finished_run_goes_on_at_another_world_size_and_from_disk(tmp_path):
    flags, metrics = [*TINY, "--out", tmp_path / "run", "--resume"], tmp_path / "metrics"
    assert on_pool(2, metrics, *flags, "--steps", 3).status == 0
    disk = ["--offload", "disk", "--offload-dir", tmp_path / "shards"]
    resumed = on_pool(3, metrics, *flags, "--steps", 6, *disk)
    assert "after step 3" in resumed.output
    whole = on_pool(1, tmp_path / "whole", *TINY, "--steps", 6)
    assert resumed.losses == pytest.approx(whole.losses, rel=1e-6)


def test_the_export_has_the_decoders_whole_weights(unbroken):
    exported = safetensors.torch.load_file(unbroken[1] / "model.safetensors")
    first = dict(pytree.items(first_weights(llama.Config(256, 16, 1, 2))))
    assert exported.keys() == first.keys()
    for name, x in exported.items():
        assert 0 < (x - first[name]).abs().max() < 8 * 2 * 5e-3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "already holds a checkpoint. Add --resume"),
        ("--resume --seed 1 --batch 4", "--batch was 6 and is now 4; --seed was 0 and is now 1"),
        ("--resume --layers 2", "--layers was 1 and is now 2"),
        (f"--resume --data {__file__}", "the data's checksum was"),
        ("--resume --steps 7", "at step 8, past --steps 7"),
    ],
)
def test_a_command_that_contradicts_the_checkpoint_changes_nothing(flags, message, unbroken):
    _, out = unbroken
    before = files_in(out)
    assert message in on_pool(2, out / "metrics", *DROPPING, "--out", out, *flags.split()).status
    assert files_in(out) == before


def poisoning_the_last_rank(mesh, steps, *words):
    """At `steps`, the loss is as usual and one rank's gradient is not finite."""
    poison = torch.ones(())

    def cross_entropy(logits, targets):
        return real_loss(logits, targets) + (logits - logits.detach() + poison).sqrt().mean() * 0

    def take_step(run, state, step, heard):
        poison.fill_(step not in steps or mesh.rank < mesh.size - 1)
        result = real_step(run, state, step, heard)
        poison.fill_(1)
        return result

    real_loss, real_step = step.cross_entropy, run_module._take_step
    with (
        mock.patch.object(step, "cross_entropy", cross_entropy),
        mock.patch.object(run_module, "_take_step", take_step),
    ):
        return on_rank(mesh, *words)


def test_all_ranks_skip_a_bad_gradient_and_stop_after_five_in_a_row(unbroken, tmp_path):
    bad = [3, 5, 6, 7, 8, 9]
    flags = [*DROPPING, "--steps", 20]
    result = on_pool(2, tmp_path / "metrics", bad, *flags, body=poisoning_the_last_rank)
    assert "Every rank stopped at step 9: a gradient is not finite, for 5 steps" in result.status
    assert [row["step"] for row in result.rows if row["skipped"]] == bad
    assert result.output.count("skipped on every rank") == len(bad)
    assert result.losses[:3] == unbroken[0].losses[:3] and None not in result.losses
    assert result.rows[2]["grad_norm"] is None


def failing_to_save_on_the_last_rank(mesh, *words):
    def write(*args, real=save_module._write):
        if mesh.rank == mesh.size - 1:
            raise fshard.FshardError("The disk is full.")
        return real(*args)

    def start(saver, *args, real=Saver.start):
        real(saver, *args)
        while saver.is_writing:
            time.sleep(0.01)

    with mock.patch.object(save_module, "_write", write), mock.patch.object(Saver, "start", start):
        status, output = on_rank(mesh, *words)
    return status.removeprefix("Rank 1 failed: "), output


def test_a_save_that_fails_on_one_rank_stops_all_before_the_next_save(tmp_path):
    flags = [*TINY, "--steps", 9, "--save-every", 3, "--out", tmp_path / "run"]
    result = on_pool(2, tmp_path / "metrics", *flags, body=failing_to_save_on_the_last_rank)
    assert result.status == "The disk is full." and len(result.rows) == 3


@pytest.mark.slow
def test_weights_that_have_blown_up_are_not_saved_over_good_ones(tmp_path):
    # Each step multiplies the weights by about -1e6.
    flags = [*TINY, "--lr", 1, "--weight-decay", 1e6, "--warmup", 0, "--out", tmp_path / "run"]
    assert on_pool(2, tmp_path / "metrics", *flags, "--steps", 1).status == 0
    good = files_in(tmp_path / "run")
    result = on_pool(2, tmp_path / "metrics", *flags, "--steps", 6, "--resume")
    assert "is not finite" in result.status and "These weights were not saved" in result.status
    assert files_in(tmp_path / "run") == good


LONGER = [*DROPPING, "--steps", 120, "--save-every", 10]


def assert_unbroken(metrics):
    rows = rows_of(metrics)
    assert [row["step"] for row in rows] == list(range(1, 121))
    assert [row["loss"] for row in rows] == on_pool(2, metrics.with_name("whole"), *LONGER).losses


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [FSHARD, [*TORCHRUN, "--standalone", "--nproc-per-node", 2]])
def test_sigterm_to_the_launcher_saves(launcher, tmp_path):
    metrics, module = tmp_path / "metrics", [] if launcher == FSHARD else ["-m", "fshard"]
    words = [*launcher, *module, "train", *LONGER, "--out", tmp_path, "--metrics", metrics]
    with started(*words) as process:
        wait_for_step(process, metrics, 15)
        process.terminate()
        status, output = finish(process)
    reached = len(rows_of(metrics))
    assert status != 0 and f"SIGTERM after step {reached}." in output
    status, output = command(*words, "--resume")
    assert status == 0 and f"after step {reached}\n" in output
    assert_unbroken(metrics)


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_saves_in_the_default_folder(tmp_path):
    metrics, text = tmp_path / "metrics", tmp_path / "a.txt"
    text.write_text("the rank saves the shard\n" * 99)
    terminal = ["setsid", "env", "--default-signal=INT", f"--chdir={tmp_path}"]
    words = [*terminal, *FSHARD, "train", *TINY, "--data", text, "--metrics", metrics]
    with started(*words, "--steps", 10**6) as process:
        wait_for_step(process, metrics, 5)
        os.killpg(process.pid, signal.SIGINT)
        status, output = finish(process)
    reached = len(rows_of(metrics))
    assert status == 130 and "Traceback" not in output and "--out fshard-runs/1 --resume" in output
    saved = fshard.load(tmp_path / "fshard-runs/1/checkpoint", {"step": 0}, strict=False)
    assert saved == {"step": reached}


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, long(1)])
def test_torchrun_restarts_after_a_kill_and_ends_as_an_unbroken_run(victim, tmp_path):
    metrics = tmp_path / "metrics"
    job = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--max-restarts", 1, "-m", "fshard"]
    with started(*job, "train", *LONGER, "--out", tmp_path, "--metrics", metrics) as process:
        wait_for_step(process, metrics, 15)
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(ranks[victim]), signal.SIGKILL)
        status, output = finish(process)
    assert status == 0 and "resuming" in output and "after step" in output, output
    assert_unbroken(metrics)


@pytest.mark.slow
def test_a_failure_of_one_rank_between_steps_ends_the_job_with_its_cause(tmp_path):
    metrics = tmp_path / "logs" / "metrics"
    with started(*FSHARD, "train", *TINY, "--steps", 10**6, "--metrics", metrics) as process:
        wait_for_step(process, metrics, 3)
        metrics.parent.rename(tmp_path / "gone")
        status, output = finish(process)
    assert status == 1 and output.count("Cannot write") == 1 and "Traceback" not in output
