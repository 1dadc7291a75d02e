"""Killed writers, full disks, damaged files and hostile manifests."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import random
import re
import resource
import signal
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fshard
from fshard import FshardError
from fshard.checkpoint import atomic_io, manifest, save

from support.pool import long, on, run
from support.training import ROOT, finish, started


def state(generation):
    grid = torch.arange(24.0).view(6, 4) + generation
    return {"a": grid, "b": -grid.double()[:3], "generation": generation}


def save_state(mesh, folder, generation):
    fshard.save(folder, fshard.shard(state(generation), mesh))


def generation_in(mesh, folder):
    """Which save the folder holds, which must be all of one."""
    tree = fshard.gather(fshard.load(folder, fshard.shard(state(0), mesh)))
    torch.testing.assert_close(tree, state(tree["generation"]), rtol=0, atol=0)
    return tree["generation"]


def data_file(folder, rank):
    return folder / manifest.read(folder).files[rank].name


def save_until(mesh, folder, generation, victim, line, everyone):
    """Saves in short writes. Rank `victim` dies at the `line`-th line that its writer runs."""
    pids = fshard.all_gather(torch.tensor([os.getpid()]), mesh).tolist()
    tree, lines, write = fshard.shard(state(generation), mesh), itertools.count(), os.write

    def die():
        for pid in [pid for pid in pids if everyone and pid != os.getpid()] + [os.getpid()]:
            os.kill(pid, signal.SIGKILL)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line and mesh.rank == victim:
            die()
        return trace if frame.f_code.co_filename in (save.__file__, atomic_io.__file__) else None

    with mock.patch("os.write", lambda descriptor, data: write(descriptor, data[:64])):
        sys.settrace(trace)
        try:
            fshard.save(folder, tree)
        finally:
            sys.settrace(None)
    if mesh.rank == victim:  # It ran fewer lines, having listed the folder before another's write.
        die()
    return next(lines)


def survive_kills(folder, points):
    """Each point is a rank, the fraction of its save at which it dies, and whether all do."""
    alone, outcomes = fshard.make_mesh(device="cpu"), []
    run(2, save_state, folder, 0)
    lines = run(2, save_until, folder, 1, None, None, False)
    good = 1
    for generation, (victim, fraction, everyone) in enumerate(points, 2):
        with pytest.raises(pytest.fail.Exception, match=r"process died|Peer(Lost)?Error"):
            run(2, save_until, folder, generation, victim, int(fraction * lines[victim]), everyone)
        found = generation_in(alone, folder)
        assert found in (good, generation)
        outcomes.append(found == generation)
        good = found
    assert set(outcomes) == {False, True}, "The kills must fall on both sides of the publication."
    run(2, save_state, folder, -1)
    assert (generation_in(alone, folder), len(os.listdir(folder))) == (-1, 3)
    return outcomes


def test_a_killed_writer_leaves_a_whole_checkpoint(tmp_path):
    survive_kills(tmp_path, [(1, 0.6, False), (0, 0.7, True), (0, 0.96, False)])


@pytest.mark.long
def test_a_writer_killed_at_150_points_leaves_a_whole_checkpoint(tmp_path):
    rng = random.Random(0)
    points = [(rng.choice([0, 0, 1]), rng.random(), rng.random() < 0.5) for _ in range(150)]
    print(sum(survive_kills(tmp_path, points)), "kills came after the publication")


@contextlib.contextmanager
def full_disk(call):
    """The `call`-th system call that needs space fails, as do all after it."""
    calls = itertools.count()

    def failing(original):
        def attempt(target, *args):
            is_pipe = isinstance(target, int) and stat.S_ISFIFO(os.fstat(target).st_mode)
            if not is_pipe and next(calls) >= call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(target, *args)

        return attempt

    names = ("open", "write", "fsync", "replace")
    with mock.patch.multiple(os, **{name: failing(getattr(os, name)) for name in names}):
        yield


@on(2)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_disk_that_fills_at_any_call_leaves_a_whole_checkpoint(mesh, tmp_path, victim):
    save_state(mesh, tmp_path, good := 0)
    for generation in range(1, 100):
        try:
            with full_disk(generation - 1 if mesh.rank == victim else 10**9):
                save_state(mesh, tmp_path, generation)
        except FshardError as error:
            assert re.search(rf"Cannot write {tmp_path}.*No space left", str(error))
            found = generation_in(mesh, tmp_path)
            assert found in (good, generation)
            good = found
        else:
            break
    assert generation > 8 and generation_in(mesh, tmp_path) == generation


def fill_the_disk(mesh, folder):
    small, large = (fshard.shard(torch.arange(float(n)), mesh) for n in (1000, 2**20))
    fshard.save(folder, small)
    kept = sorted(os.listdir(folder))
    with pytest.raises(FshardError, match="No space left"):
        fshard.save(folder, large)
    fshard.psum(1, mesh)
    assert fshard.load(folder, small).local.equal(small.local)
    return kept == sorted(os.listdir(folder))


@pytest.mark.long
def test_a_file_system_that_is_really_full_keeps_its_checkpoint(tmp_path):
    """It mounts one of 1 MiB in a namespace of its own, which takes root or user namespaces."""
    call = f"print(fshard.launch(fill_the_disk, {str(tmp_path)!r}, ranks=2))"
    script = 'mount -t tmpfs -o size=1m none "$1" && exec "$2" -c "$3"'
    words = ["sh", "-c", script, "sh", tmp_path, sys.executable]
    words += [f"from test_checkpoint_faults import *; {call}"]
    path = f"{ROOT / 'tests'}:{ROOT / 'tests' / 'checkpoint'}"
    with started("unshare", "--map-root-user", "--mount", *words, PYTHONPATH=path) as job:
        status, output = finish(job)
    assert status == 0 and "[True, True]" in output, output


@on(2)
def test_a_file_cut_short_by_the_system_is_removed(mesh, tmp_path):
    save_state(mesh, tmp_path, 1)
    fshard.export(tmp_path / "whole", big := fshard.shard(torch.ones(4096), mesh))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(FshardError, match="File too large"):
            fshard.save(tmp_path, big)
        with pytest.raises(FshardError, match="File too large"):
            fshard.export(tmp_path / "whole", big)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert generation_in(mesh, tmp_path) == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_two_jobs_cannot_save_to_one_directory_at_once(tmp_path):
    descriptor = os.open(tmp_path / "fshard.lock", os.O_RDWR | os.O_CREAT)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(FshardError, match="Another job"):
        fshard.save(tmp_path, 1)
    os.close(descriptor)
    assert os.listdir(tmp_path) == ["fshard.lock"]


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def replace_with_pipe(path, other):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "truncated": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path, other: os.truncate(path, 0),
    "longer": lambda path, other: os.truncate(path, path.stat().st_size + 1),
    "early bit": lambda path, other: path.write_bytes(flipped(path.read_bytes(), 50)),
    "late bit": lambda p, other: p.write_bytes(flipped(p.read_bytes(), 8 * p.stat().st_size - 30)),
    "missing": lambda path, other: path.unlink(),
    "from another save": lambda path, other: path.write_bytes(other.read_bytes()),
    "a pipe": replace_with_pipe,
}


def refusals(mesh, folders):
    found = []
    for folder in folders:
        with pytest.raises(FshardError) as caught:
            generation_in(mesh, folder)
        found.append(str(caught.value))
    return found


def save_in_each(mesh, folders):
    for generation, folder in enumerate(folders):
        save_state(mesh, folder, generation)


@pytest.mark.parametrize("target, world", [(0, 3), (1, 3), (1, 1), ("manifest", 2)])
def test_damage_is_named_on_every_rank(tmp_path, target, world):
    def victim(folder):
        return folder / manifest.NAME if target == "manifest" else data_file(folder, target)

    other, *folders = [tmp_path / name for name in ("other", *DAMAGE)]
    run(2, save_in_each, [other, *folders])
    names = [victim(folder).name for folder in folders]
    if target == "manifest":  # It is sound in itself, but its files are not there.
        names[list(DAMAGE).index("from another save")] = data_file(other, 0).name[:-18]
    for folder, damage in zip(folders, DAMAGE.values(), strict=True):
        damage(victim(folder), victim(other))
    for messages in run(world, refusals, folders):
        for name, message in zip(names, messages, strict=True):
            assert name in message


@pytest.fixture
def folder(tmp_path):
    run(2, save_state, tmp_path / "saved", 1)
    return tmp_path / "saved"


def sign(folder, body):
    """Writes a manifest whose own checksum is right, as its author could."""
    unsigned = {key: x for key, x in body.items() if key != "checksum"}
    signed = unsigned | {"checksum": manifest.checksum(unsigned)}
    (folder / manifest.NAME).write_text(json.dumps(signed))


def edited(body, route, value):
    body = node = json.loads(json.dumps(body))
    for key in route[:-1]:
        node = node[key]
    node[route[-1]] = value
    return body


def test_a_hostile_manifest_is_refused(folder):
    path, alone = folder / manifest.NAME, fshard.make_mesh(device="cpu")
    body, first = json.loads(path.read_text()), data_file(folder, 0)
    outside = Path(folder.parent, first.name)
    outside.write_bytes(first.read_bytes())
    cases = [
        (["version"], 2, "version 2.*Upgrade fshard"),
        (["files", 0, "name"], f"../{first.name}", "in its folder"),
        (["files", 0, "name"], str(outside), "in its folder"),
        (["files", 0, "name"], first.name + "\n", "in its folder"),
        (["files"], body["files"][::-1], "in its folder"),
        (["files"], [0] * (manifest.MAX_RANKS + 1), "131073 files"),
        (["files", 0, "size"], 10**30, "bytes"),
        (["leaves", "a", "shape"], [2**40, 2**40], "at most 64 dims"),
        (["leaves", "a", "shape"], [1] * 65, "at most 64 dims"),
        (["leaves", "a", "shape"], [-6, -4], "at most 64 dims"),
        (["leaves", "a", "cuts"], [[0, 10**12, 1]], "placements"),
        (["leaves", "a", "cuts"], [[0, 2, 1]] * 60, "placements"),
        (["leaves", "a", "cuts"], [[0, 2, 0]], "placements"),
        (["leaves", "a", "cuts"], [[1, 2, 1]], "lacks the chunk"),
        (["leaves", "generation", "value"], [[1]], "neither a tensor nor a value"),
    ]
    for route, value, words in cases:
        sign(folder, edited(body, route, value))
        with pytest.raises(FshardError, match=words):
            generation_in(alone, folder)
    for text, words in [("[" * 10**6, "nested too deeply"), ("9" * 10**6, "not valid JSON")]:
        path.write_text(text)
        with pytest.raises(FshardError, match=words):
            generation_in(alone, folder)
    os.truncate(path, 2**36)
    with pytest.raises(FshardError, match=f"the limit is {manifest.MAX_BYTES}"):
        generation_in(alone, folder)
    sign(folder, body)
    assert generation_in(alone, folder) == 1


def routes(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [route for key in keys for route in [[key], *([key, *r] for r in routes(node[key]))]]


JUNK = [None, True, False, 0, 1, 2, 3, -1, 2**63, 10**400, 0.5, 1.0, float("nan"), "", "..", "\0"]
JUNK += ["float64", "nan", "\ud800", [], [[]], [0, 2, 1], [True, 2, 1], {}, {"value": {}}]


@pytest.mark.parametrize("rounds", [400, long(30000)])
def test_a_fuzzed_manifest_or_header_gives_the_saved_tensors_or_our_error(folder, rounds):
    rng, path, alone = random.Random(rounds), folder / manifest.NAME, fshard.make_mesh(device="cpu")
    text, data = path.read_bytes(), data_file(folder, 1)
    body, sound, like = json.loads(text), data.read_bytes(), fshard.shard(state(0), alone)
    length = int.from_bytes(sound[:8], "little")
    header, refused = json.loads(sound[8 : 8 + length]), 0
    for _ in range(rounds):
        data.write_bytes(sound)
        kind, expected = rng.choice(["bit", "splice", "field", "field", "header"]), state(1)
        if kind == "bit":
            path.write_bytes(flipped(text, rng.randrange(8 * len(text))))
        elif kind == "splice":
            path.write_bytes(text[: rng.randrange(len(text))] + text[rng.randrange(len(text)) :])
        elif kind == "field":
            sign(folder, edited(body, rng.choice(routes(body)), rng.choice(JUNK)))
            del expected["generation"]  # A signed manifest may say what it likes of a value.
        else:
            new = json.dumps(edited(header, rng.choice(routes(header)), rng.choice(JUNK))).encode()
            data.write_bytes(new := len(new).to_bytes(8, "little") + new + sound[8 + length :])
            file = manifest.File(data.name, len(new), hashlib.sha256(new).hexdigest())
            sign(folder, edited(body, ["files", 1], file._asdict()))
        try:
            tree = fshard.gather(fshard.load(folder, like))
        except FshardError as error:
            assert str(folder) in str(error) and len(str(error)) < 2000
            refused += 1
        else:
            torch.testing.assert_close({key: tree[key] for key in expected}, expected)
    assert rounds / 2 < refused < rounds
