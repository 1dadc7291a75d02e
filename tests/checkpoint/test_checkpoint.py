"""save, load and export: exact state at any world size, and refusals that reach every rank."""

import dataclasses
import math
import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fshard
from fshard import FshardError, optim
from fshard.checkpoint import safetensors_io

from support.pool import on_both, run

SHAPES = [(), (2,), (1, 5), (5, 3), (0, 4), (3, 0), (7, 2, 3)]
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn, torch.bfloat16]
DTYPES += [torch.float16, torch.float64, torch.complex64, torch.complex128]
VALUES = [7, -(10**30), 0.1, -0.0, math.inf, math.nan, "é\n\ud800", "", True, None]


@dataclasses.dataclass
class Progress:
    step: object
    best: object


def wholes():
    torch.manual_seed(3)
    shaped = {str(shape): torch.randn(shape) for shape in SHAPES}
    typed = {str(dtype): (torch.rand(5, 3) * 90).to(dtype) for dtype in DTYPES}
    odd = {
        "transposed": torch.randn(4, 7).T,
        "conjugate": torch.randn(3, dtype=torch.cdouble).conj(),
    }
    return shaped | typed | odd


def random_rule(mesh, seed):
    def rule(path, x):
        rng = random.Random(f"{seed} {path}")
        return {a: rng.randrange(x.ndim) for a, _ in mesh.axes if x.ndim and rng.random() < 0.8}

    return rule


def zeros(tree):
    return {name: torch.zeros(x.shape, dtype=x.dtype) for name, x in tree.items()}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (x.dtype, x.shape), name
        assert actual[name].tolist() == x.tolist(), name


def save_everything(mesh, folder, seed):
    shards = fshard.shard(wholes(), mesh, rule=random_rule(mesh, seed))
    tree = {"shards": shards, "plain": wholes(), "values": VALUES, "at": Progress(4, 0.5)}
    fshard.save(folder, tree)
    assert_identical(fshard.gather(shards), wholes())


def load_everything(mesh, folder, seed):
    shards = fshard.shard(zeros(wholes()), mesh, rule=random_rule(mesh, seed))
    like = {"shards": shards, "plain": zeros(wholes()), "values": [0] * len(VALUES)}
    tree = fshard.load(folder, like | {"at": Progress(0, None)})
    assert_identical(fshard.gather(tree["shards"]), wholes())
    assert_identical(tree["plain"], wholes())
    assert repr(tree["values"]) == repr(VALUES)
    assert tree["at"] == Progress(4, 0.5)
    assert all(tree["shards"][name].layout == x.layout for name, x in shards.items())
    assert_identical(fshard.gather(shards), zeros(wholes()))


@pytest.mark.parametrize(
    "saver, loaders", [(2, [1, 3, 4]), (1, [2]), (4, ["2x2"]), ("2x2", [3, "2x2"])]
)
def test_every_shape_and_dtype_loads_at_any_world_size_and_rule(tmp_path, saver, loaders):
    seed = random.Random(str(saver)).randrange(1000)
    run(saver, save_everything, tmp_path, seed)
    for i, loader in enumerate(loaders):
        run(loader, load_everything, tmp_path, seed + 1 + i)


def train(mesh, folder, start, stop):
    """AdamW on a fixed problem, resuming from `folder` and saving to it at every step."""
    torch.manual_seed(0)
    first = {str(shape): torch.randn(shape, dtype=torch.float64) for shape in SHAPES}
    adamw, params = optim.adamw(0.1), fshard.shard(first, mesh)
    moments = adamw.init(params)
    if start is None:
        fshard.save(folder, (params, moments))
    else:
        params, moments = fshard.load(folder, (params, moments))
        assert moments["step"] == start
    for _ in range(start or 0, stop):
        grads = fshard.grad(fshard.fsdp(lambda p: sum(x.sin().sum() for x in p.values())))(params)
        params, moments = adamw.step(params, grads, moments)
        fshard.save(folder, (params, moments))
    return first, fshard.gather(params)


def test_training_resumes_from_step_0_and_at_other_world_sizes(tmp_path):
    run(2, train, tmp_path, None, 0)
    for start, world in enumerate([2, 1, 3, 4]):
        first, last = run(world, train, tmp_path, start, start + 1)[0]
    reference = torch.optim.AdamW([x.requires_grad_() for x in first.values()], 0.1)
    for _ in range(4):
        reference.zero_grad()
        sum(x.sin().sum() for x in first.values()).backward()
        reference.step()
    torch.testing.assert_close(last, first, rtol=1e-12, atol=1e-12)


@on_both(2, quick=2)
def test_leaves_come_back_to_where_like_rests(mesh, tmp_path):
    whole = {"w": torch.randn(5, 3), "b": torch.randn(1)}
    shards = fshard.shard(whole, mesh)
    places = [shards, fshard.to_host(shards), fshard.to_disk(shards, tmp_path / "scratch")]
    fshard.save(tmp_path / "saved", places)
    like = places[1:] + places[:1]
    with torch.inference_mode():
        loaded = fshard.load(tmp_path / "saved", like)
    for tree, model in zip(loaded, like, strict=True):
        assert_identical(fshard.gather(tree), whole)
        assert tree["w"].layout.offload == model["w"].layout.offload
        assert not tree["w"].local_tensor.is_inference()
    assert (
        Path(loaded[1]["w"].local_tensor.untyped_storage().filename).parent == tmp_path / "scratch"
    )


@on_both(1, "sockets 3")
def test_a_tree_with_no_sharded_leaf_is_written_once(mesh, tmp_path):
    fshard.save(tmp_path, {"step": 3, "x": torch.arange(4)})
    assert sum("x" in load_file(path) for path in tmp_path.glob("*.safetensors")) == 1
    tree = fshard.load(tmp_path, {"step": 0, "x": torch.empty(4, dtype=torch.long, device="meta")})
    assert (tree["step"], tree["x"].tolist()) == (3, [0, 1, 2, 3])


@on_both("2x2")
def test_replicas_are_written_once_and_submeshes_must_agree(mesh, tmp_path):
    whole = torch.randn(6, 2)
    tree = {"w": fshard.shard(whole, mesh), "sub": fshard.shard(whole + 1, mesh["shard"])}
    fshard.save(tmp_path, tree)
    pieces = [x for path in tmp_path.glob("*.safetensors") for x in load_file(path).values()]
    assert sum(x.numel() for x in pieces) == 2 * whole.numel()
    tree["sub"] = fshard.tree.map(lambda x: x + mesh["replicate"].rank, tree["sub"])
    with pytest.raises(FshardError, match='different values of leaf "sub"'):
        fshard.save(tmp_path, tree)
    assert torch.equal(fshard.gather(fshard.load(tmp_path, tree))["sub"], whole + 1)


@on_both(2)
def test_what_cannot_be_saved_is_refused_on_every_rank(mesh, tmp_path):
    w, rank = fshard.shard(torch.ones(4), mesh), mesh.rank
    cases = [
        ({"mean": torch.tensor(float(rank))}, r'"mean".*pmean.*all_gather'),
        ({"seen": rank}, r'"seen" is 0 on rank 0 but 1 on rank 1'),
        ({f"key{rank}": 0}, "key0.*key1"),
        ({"odd": {1} if rank else 0}, 'the set at "odd"'),
        ({Path("a"): 0, "a": 1}, 'Two leaves have the path "a"'),
        ({"x": torch.empty(2, device="meta")}, '"x".*meta device'),
        ({"x": torch.eye(2).to_sparse()}, '"x".*not dense'),
        ({"__metadata__": torch.ones(1)}, "reserves"),
    ]
    for extra, words in cases:
        with pytest.raises(FshardError, match=words):
            fshard.save(tmp_path, {"w": w} | extra)
    with pytest.raises(FshardError, match="same directory"):
        fshard.save(tmp_path / "apart" / str(rank), w)
    with pytest.raises(FshardError, match="under jit, grad or vmap"):
        fshard.jit(lambda w: fshard.save(tmp_path, w))(w)
    assert os.listdir(tmp_path) == ["apart"]


@on_both(2)
def test_a_checkpoint_of_another_tree_is_refused_with_the_differences(mesh, tmp_path):
    def tree(**leaves):
        return fshard.shard(leaves, mesh)

    fshard.save(tmp_path, tree(a=torch.ones(4), b=torch.ones(3), c=torch.ones(2), n=1, old=1))
    like = tree(a=torch.ones(5), b=torch.ones(3).half(), c=torch.ones(2), n=torch.ones(1), new=1)
    with pytest.raises(FshardError) as caught:
        fshard.load(tmp_path, like)
    for words in (
        'lacks "new"',
        'extra "old"',
        '"a" as (4,) float32 instead of (5,)',
        '"b"',
        '"n"',
    ):
        assert words in str(caught.value)
    assert '"c"' not in str(caught.value)
    with pytest.raises(FshardError, match=r"no checkpoint in .*nowhere"):
        fshard.load(tmp_path / "nowhere", like)


@on_both(2)
def test_ranks_that_load_different_checkpoints_raise(mesh, tmp_path):
    for i in range(2):
        fshard.save(tmp_path / str(i), w := fshard.shard(torch.randn(4), mesh))
    with pytest.raises(FshardError, match="same directory"):
        fshard.load(tmp_path / str(mesh.rank), w)


def test_saving_again_removes_our_old_files_and_no_others(tmp_path):
    others = ["notes.txt", "manifest.json", "model.safetensors", "fshard-mine.safetensors"]
    for name in others:
        (tmp_path / name).write_text(name)
    run(4, save_everything, tmp_path, 0)
    run(2, save_everything, tmp_path, 1)
    assert [(tmp_path / name).read_text() for name in others] == others
    assert len(os.listdir(tmp_path)) == len(others) + 3


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts reads through /proc")
@on_both(4)
def test_a_rank_reads_its_own_part_and_its_share_of_the_verification(mesh, tmp_path):
    whole = torch.randn(32, 8192)
    fshard.save(tmp_path, fshard.shard(whole, mesh))
    for dim in (0, 1):
        like = fshard.shard(whole, mesh, rule=lambda *_, dim=dim: {"shard": dim})
        before = bytes_read()
        loaded = fshard.load(tmp_path, like)
        assert bytes_read() - before < 0.55 * whole.nbytes
        assert torch.equal(loaded.local, like.local)


def test_any_box_of_a_stored_tensor_is_read_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_io, "_PAGE", 24)
    monkeypatch.setattr(safetensors_io, "_CHUNK", 64)
    rng = random.Random(0)
    tensors = {str(i): torch.randn([rng.randint(1, 9) for _ in range(i % 5)]) for i in range(200)}
    fshard.export(tmp_path / "x", tensors)
    for name, source in safetensors_io.read_header(tmp_path / "x").items():
        spans = [sorted(rng.sample(range(n + 1), 2)) for n in source.shape]
        spans = [rng.choice([span, (0, n)]) for span, n in zip(spans, source.shape, strict=True)]
        expected = tensors[name][tuple(slice(*span) for span in spans)]
        source.fill(out := torch.empty(expected.shape), [start for start, _ in spans])
        assert torch.equal(out, expected)


@on_both(1, "sockets 3", "2x2")
def test_export_writes_whole_tensors_that_safetensors_reads(mesh, tmp_path):
    tensors = {name: x for name, x in wholes().items() if x.dtype != torch.complex128}
    shards = fshard.to_host(fshard.shard(tensors, mesh, rule=random_rule(mesh, 0)))
    path = tmp_path / "new" / "all.safetensors"
    fshard.export(path, shards | {"extra": [torch.ones(2), None]})
    refused = {"n": (1, "only tensors"), "z": (torch.ones(1, dtype=torch.cdouble), "complex128")}
    for name, (x, words) in refused.items():
        with pytest.raises(FshardError, match=words):
            fshard.export(path, shards | {name: x})
    with pytest.raises(FshardError, match="Cannot write"):
        fshard.export(path.parent, shards)
    assert_identical(load_file(path), tensors | {"extra.0": torch.ones(2)})
    assert (os.listdir(tmp_path), os.listdir(path.parent)) == (["new"], [path.name])


@on_both(1, "sockets 3", quick=3)
def test_the_first_format_loads_for_ever(mesh):
    """The fixture was written on a 2x2 mesh by the first release. It must never be rewritten."""
    expected = {
        "rows": torch.arange(21.0).view(7, 3),
        "grid": torch.arange(15).view(3, 5).bfloat16(),
        "nested": torch.arange(7),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
        "wide": torch.tensor([1 + 2j, 3 - 4j, 5j], dtype=torch.complex128),
    }
    like = [fshard.shard(zeros(expected), mesh), torch.zeros(2, dtype=torch.bool), [0] * 6]
    shards, plain, values = fshard.load(Path(__file__).parents[1] / "fixtures" / "format-1", like)
    assert_identical(fshard.gather(shards), expected)
    assert plain.tolist() == [True, False]
    assert repr(values) == repr([12, 0.1, -math.inf, "é", True, None])
