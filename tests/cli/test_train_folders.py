"""What `fshard train` keeps, what it refuses to overwrite, and how it ends."""

import fcntl
import os
import shutil
import signal
import subprocess
from unittest import mock

import pytest
import torch

import fshard
from fshard.cli.main import main
from fshard.cli.train import command as train
from fshard.cli.train import run, run_dir
from fshard.utils.errors import RankError

from support.pool import on
from support.training import FSHARD, TINY, TORCHRUN, command, on_pool, on_rank, rows_of


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_keep_leaves_the_newest_checkpoints(tmp_path):
    flags = [*TINY, "--out", tmp_path, "--save-every", 2, "--keep", 3]
    result = on_pool(2, tmp_path / "metrics", *flags, "--steps", 9)
    assert result.status == 0 and result.output.count("saved") == 5
    steps = {
        path.name: fshard.load(path, {"step": 0}, strict=False)["step"]
        for path in tmp_path.glob("checkpoint*")
    }
    assert steps == {"checkpoint": 9, "checkpoint-8": 8, "checkpoint-6": 6}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.safetensors", "holds a model"),
        ("notes", "something other than metrics"),
        ("run.lock", "Another run is using"),
    ],
)
def test_other_work_is_not_overwritten(name, message, tmp_path):
    (tmp_path / name).write_text('{"step": 1, "text": "mine"}\n')
    before, words = files_in(tmp_path), [*TINY, "--out", tmp_path, "--metrics", tmp_path / "notes"]
    with (tmp_path / name).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert message in on_rank(fshard.make_mesh(device="cpu"), *words)[0]
    assert files_in(tmp_path) == before


def alone(*words, **options):
    return on_rank(fshard.make_mesh(device="cpu"), *TINY, *words, **options)


def test_a_run_on_the_users_data_gets_a_folder_of_its_own(tmp_path):
    (tmp_path / "a.txt").write_text("the rank saves the shard\n" * 9)
    flags, runs = ["--data", tmp_path, "--steps", 1], tmp_path / "runs"
    for number in "12":
        status, output = alone(*flags, "--keep", 2, runs=runs)
        assert status == 0 and f"exported  {runs / number}" in output
    assert "after step 1" in alone(*flags, "--out", runs / "1", "--resume", runs=runs)[1]
    assert alone("--steps", 1, runs=runs)[0] == 0 and sorted(os.listdir(runs)) == ["1", "2"]
    file = tmp_path / "a.txt"
    assert "Name a folder with --out" in alone("--data", file, runs=file / "runs")[0]


@pytest.mark.slow
def test_torchrun_restarts_a_run_in_the_folder_that_it_was_given(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("the rank saves the shard\n" * 9)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "attempt/0/error.json"))
    flags = ["--data", tmp_path / "a.txt", "--metrics", tmp_path / "metrics"]
    for count in (0, 1):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(count))
        status, output = alone(*flags, "--steps", count + 1, runs=tmp_path / "runs")
    assert status == 0 and "after step 1" in output and os.listdir(tmp_path / "runs") == ["1"]


@pytest.mark.slow
def test_a_run_replaces_only_its_own_logs(tmp_path):
    theirs, logs = ["--metrics", tmp_path / "a.jsonl"], ["--tensorboard", tmp_path / "logs"]
    first, second = (["--out", tmp_path / name, "--resume", "--steps"] for name in "ab")
    assert alone(*first, 2, *theirs, *logs)[0] == alone(*second, 1)[0] == 0
    before = files_in(tmp_path)
    for flags in ([], ["--out", tmp_path / "c"], ["--out", tmp_path / "c", "--resume"]):
        assert "the metrics of another run" in alone(*flags, *theirs)[0]
        assert "the logs of another run" in alone(*flags, *logs)[0]
    assert "the metrics of another run" in alone(*second, 3, *theirs)[0]
    assert files_in(tmp_path) == before
    shutil.rmtree(tmp_path / "a" / "checkpoint")  # As if it had been killed before its first save.
    (tmp_path / "a" / "model.safetensors").unlink()
    assert alone(*first, 1, *theirs, *logs)[0] == 0 and len(rows_of(tmp_path / "a.jsonl")) == 1


@pytest.mark.slow
def test_a_checkpoint_that_is_kept_stays_private(tmp_path):
    flags = ["--out", tmp_path, "--keep", 2, "--resume", "--steps"]
    assert alone(*flags, 1)[0] == 0
    (tmp_path / "checkpoint").chmod(0o700)
    assert alone(*flags, 2)[0] == 0 and (tmp_path / "checkpoint-1").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("axes", [{"shard": 2}, {"replicate": 2, "shard": 1}])
@on(2)
def test_the_checksum_of_frozen_weights_is_that_of_their_full_values(mesh, axes):
    full = [torch.arange(5.0), torch.full((1, 3), 1.5, dtype=torch.bfloat16)]
    mesh = fshard.make_mesh(axes, device="cpu")
    found = run_dir._sums_of_bytes(fshard.shard(full, mesh), mesh)
    assert found == [int(x.view(torch.uint8).sum()) for x in full]


def test_a_model_folder_is_the_same_by_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.json").write_text('{"--model": "x"}')
    for name in "xy":
        os.mkdir(name)
    run_dir._check_same_run(tmp_path, {"--model": "./x/"})
    with pytest.raises(fshard.FshardError, match="was x and is now y"):
        run_dir._check_same_run(tmp_path, {"--model": "y"})


def test_sigterm_at_the_start_gives_143(tmp_path):
    def terminated(*args, real=run.prepare):
        signal.raise_signal(signal.SIGTERM)
        return real(*args)

    with mock.patch.object(run, "prepare", terminated):
        status, output = on_rank(fshard.make_mesh(device="cpu"), *TINY)
    assert status == 143 and "before step 1" in output
    with mock.patch.object(train.fshard, "launch", side_effect=RankError("", terminated=True)):
        assert main(["train"]) == 143


@pytest.mark.slow
def test_a_restart_does_not_turn_a_refusal_into_a_resume(tmp_path):
    assert on_pool(2, tmp_path / "metrics", *TINY, "--steps", 2, "--out", tmp_path).status == 0
    before = files_in(tmp_path)
    job = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--max-restarts", 1, "-m", "fshard"]
    status, output = command(*job, "train", *TINY, "--steps", 4, "--out", tmp_path)
    assert status != 0 and output.count("already holds a checkpoint") >= 2
    assert files_in(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("words", [["plan"], ["train", *TINY, "--steps", "3", "--out", "run"]])
def test_a_closed_stdout_is_no_error(words, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([*FSHARD, *words], stdout=writing, stderr=subprocess.PIPE, cwd=tmp_path)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert (tmp_path / "run" / "model.safetensors").exists() == ("train" in words)
