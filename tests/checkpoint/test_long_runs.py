"""Background saves, partial loads, state that grows or differs by rank, and other writers."""

import collections
import json
import os
import random
import shutil
import threading
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import fshard
from fshard.checkpoint import atomic_io, load, manifest
from fshard.distributed import host_memory

from support.oracle import close, mlp, refused
from support.pool import on, on_both, slow


@on_both(slow(2), "2x2", quick=2)
def test_a_background_save_holds_its_own_step_while_training_donates(mesh, tmp_path):
    def held_back(file, data, write=atomic_io.AtomicFile.write):
        assert go.wait(60)
        write(file, data)

    step = fshard.jit(lambda p: fshard.tree.map(lambda w: w + 1, p), donate=0)
    for rest in (lambda p: p, fshard.to_host, lambda p: fshard.to_disk(p, tmp_path / "disk")):
        p, go = rest(fshard.shard(mlp(), mesh)), threading.Event()
        with mock.patch.object(atomic_io.AtomicFile, "write", held_back):
            pending = fshard.save(tmp_path / "run", {"p": p, "step": 1}, background=True)
            p = step(step(p))
            fshard.gather(p)
            go.set()
            pending.wait()
        close(fshard.load(tmp_path / "run", {"p": p, "step": 0}), {"p": mlp(), "step": 1}, 0)


@on("sim 2")
def test_each_background_save_takes_the_pinned_memory_of_the_last(mesh, tmp_path):
    with mock.patch.object(host_memory, "SMALL", 1):
        pending = [fshard.save(tmp_path, fshard.shard(mlp(), mesh), background=True)]
        with mock.patch.object(host_memory, "_pin", side_effect=AssertionError):
            for seed in (1, 2):
                p = fshard.shard(mlp(seed=seed), mesh)
                pending.append(fshard.save(tmp_path, p, background=True))
    close(fshard.load(tmp_path, p), mlp(seed=2), 0)


@on_both(2)
def test_a_background_failure_is_raised_on_every_rank_waited_for_or_not(mesh, tmp_path):
    def full(file, data, write=atomic_io.AtomicFile.write):
        if mesh.rank == 1:
            raise fshard.FshardError("No space left")
        write(file, data)

    fshard.save(tmp_path, p := fshard.shard(mlp(), mesh))
    other = fshard.shard(mlp(seed=1), mesh)
    for then in (lambda pending: pending.wait(), lambda _: fshard.load(tmp_path, p)):
        with mock.patch.object(atomic_io.AtomicFile, "write", full), refused("No space left"):
            then(fshard.save(tmp_path, other, background=True))
        close(fshard.load(tmp_path, p), mlp(), 0)
    fshard.save(tmp_path, other, background=True)
    close(fshard.load(tmp_path, p), mlp(seed=1), 0)


@on_both("sockets 3")
def test_a_part_a_growing_list_and_each_ranks_own_state(mesh, tmp_path):
    def own(position):
        generator = torch.Generator().manual_seed(position).get_state()
        return {f"rank{mesh.rank}": {"position": position, "generator": generator}}

    p = fshard.shard(mlp(), mesh)
    history = [*range(12), {"loss": 0.5, "note": None}, torch.ones(2)]
    fshard.save(tmp_path, {"p": p, "history": history, "empty": []} | own(10 + mesh.rank))
    for start in ([], [0], [0] * 20):
        found = fshard.load(tmp_path, {"p": p, "history": start, "empty": []} | own(0))
        assert found.pop("history")[:-1] == history[:-1]
        close(found, {"p": mlp(), "empty": []} | own(10 + mesh.rank), 0)
    close(fshard.load(tmp_path, {"history": []}, strict=False)["history"][-1], torch.ones(2))
    close(fshard.load(tmp_path, {"p": p}, strict=False), {"p": mlp()}, 0)
    with refused("has the extra", "strict=False"):
        fshard.load(tmp_path, {"p": p})
    with refused('lacks "q"'):
        fshard.load(tmp_path, {"q": 0}, strict=False)
    with refused("has the extra", "p.layers.2"):
        fshard.load(tmp_path, {"p": p | {"layers": p["layers"][:2]}, "history": []} | own(0))
    with refused("position", "rank"):
        fshard.save(tmp_path, {"position": mesh.rank}, mesh=mesh)


def random_item(draw, depth):
    """Keys that look like paths and like places, tuples, and containers with nothing in them."""
    kind = draw.choice([None, list, tuple, dict] if depth else [None])
    if kind is None:
        return draw.choice([0.5, 3, "a.b", None, True])
    children = [random_item(draw, depth - 1) for _ in range(draw.randrange(3))]
    keys = draw.sample(["loss", "eval", "eval.loss", "0", 0, 1, 0.5, None], len(children))
    return dict(zip(keys, children, strict=True)) if kind is dict else kind(children)


@on(2)
def test_a_list_comes_back_as_it_was_saved(mesh, tmp_path):
    draw = random.Random(0)
    lists = [[random_item(draw, 3) for _ in range(draw.randrange(4))] for _ in range(200)]
    lists += [[{"eval.loss": 1.0, "by_class": {0: 0.5, 1: 0.25}}], []]
    saved = {f"list{i}": x for i, x in enumerate(lists)} | {f"rank{mesh.rank}": [(mesh.rank,)]}
    fshard.save(tmp_path, saved, mesh=mesh)
    for start in ([], [0.0], [None] * 5):
        assert fshard.load(tmp_path, dict.fromkeys(saved, start), mesh=mesh) == saved


def test_a_list_with_tensors_or_classes_comes_back_too(tmp_path):
    Point = collections.namedtuple("Point", "step loss")
    fshard.save(tmp_path, [torch.ones(2), [Point(1, 0.5), Point(2, 0.25)], [{7: torch.ones(3)}]])
    _, points, [table] = fshard.load(tmp_path, [torch.empty(2), [Point(0, 0.0)], []])
    assert [x.loss for x in points] == [0.5, 0.25] and table[7].tolist() == [1, 1, 1]
    with refused("has a Point", "one such item"):
        fshard.load(tmp_path, [])


@on(2)
def test_a_checkpoint_keeps_the_mode_of_the_one_that_it_replaces(mesh, tmp_path):
    def watched(file, data, write=atomic_io.AtomicFile.write):
        assert not file._temporary.stat().st_mode & 0o077
        write(file, data)

    fshard.save(tmp_path, p := fshard.shard(mlp(), mesh))
    for mode in (0o600, 0o664):
        for path in tmp_path.iterdir() if mesh.rank == 0 else ():
            path.chmod(mode)
        with mock.patch.object(atomic_io.AtomicFile, "write", watched):
            fshard.save(tmp_path, p, background=True).wait()
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode] * 3
        fshard.psum(1, mesh)


@on_both(2)
def test_load_reads_an_export_and_names_the_way_into_other_folders(mesh, tmp_path):
    import torch.distributed.checkpoint as dcp

    fshard.export(file := tmp_path / "w.safetensors", p := fshard.shard(mlp(), mesh))
    columns = fshard.shard(mlp(seed=1), mesh, rule=lambda _, x: {"shard": -1} if x.ndim else {})
    close(fshard.load(file, columns), mlp(), 0)
    close(fshard.load(file, {"gain": p["gain"]}, strict=False), {"gain": mlp()["gain"]})
    with refused("has the extra"):
        fshard.load(file, {"gain": p["gain"]})
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "theirs")
    with refused("torch.distributed.checkpoint", "from_dtensor"):
        fshard.load(tmp_path / "theirs", p)


@on(2)
def test_each_hosts_copy_is_verified(mesh, tmp_path):
    fshard.save(tmp_path / "0", tree := {"p": fshard.shard(mlp(), mesh), "ema": torch.ones(4)})
    if mesh.rank == 1:
        shutil.copytree(tmp_path / "0", tmp_path / "1")
        file = tmp_path / "1" / manifest.read(tmp_path / "1").files[0].name
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with refused("1/fshard-.*00000", "checksum"):
        fshard.load(tmp_path / str(mesh.rank), tree)


@pytest.mark.parametrize("during", ["_read_manifest", "_verify_all"])
def test_a_load_during_another_jobs_save_gives_the_old_state_or_the_new(during, tmp_path):
    def interrupted(*args):
        found = real(*args)
        if not saves:
            saves.append(fshard.save(tmp_path, torch.ones(2), mesh=fshard.make_mesh(device="cpu")))
        return found

    saves, real = [], getattr(load, during)
    fshard.save(tmp_path, torch.zeros(2))
    with mock.patch.object(load, during, interrupted):
        close(fshard.load(tmp_path, torch.empty(2)), torch.ones(2) * (during != "_verify_all"))
    fshard.save(tmp_path, torch.ones(2))
    assert len(os.listdir(tmp_path)) == 2


def test_a_newer_format_is_not_replaced(tmp_path):
    (tmp_path / manifest.NAME).write_text(text := json.dumps({"version": 99}))
    with refused("newer", "Upgrade"):
        fshard.save(tmp_path, torch.ones(2))
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_paths_mean_what_they_do_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for write in (fshard.save, fshard.export):
        with refused("s3://bucket/run is a URL"):
            write("s3://bucket/run", {"w": torch.ones(2)})
    fshard.save("~/run", 1)
    assert os.listdir() == ["home"] and fshard.load("~/run", 0) == 1
    for old in ("~/old", "s3:/bucket/run"):  # An absolute path reaches folders with such names.
        fshard.save(tmp_path / old, 2)
        assert fshard.load(tmp_path / old, 0) == 2
    with refused("is a folder"):
        fshard.export(".", {"w": torch.ones(2)})


def test_export_keeps_a_files_mode_and_takes_the_newer_dtypes(tmp_path):
    names = ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]
    data = torch.arange(6, dtype=torch.uint8).view(2, 3)
    tree = {name: data.view(getattr(torch, name)) for name in names}
    (file := tmp_path / "w").touch(0o600)
    fshard.export(file, tree)
    fshard.save(tmp_path / "run", tree)
    assert file.stat().st_mode & 0o777 == 0o600
    for found in (load_file(file), fshard.load(file, tree), fshard.load(tmp_path / "run", tree)):
        assert all(found[name].view(torch.uint8).equal(data) for name in names)
        assert [found[name].dtype for name in names] == [x.dtype for x in tree.values()]
