"""State that a new process cannot describe: loaders' positions, generators, and averaged counts."""

import collections
import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch

import fshard
from fshard.checkpoint import python_state

from support.oracle import close, mlp, refused
from support.pool import on, on_both

LEAVES = [
    *(0.5, 2**100, "a.b", None, True, b"", b"\xff\0", np.int64(3), np.float32(0.5), np.bool_(True)),
    *(np.arange(6, dtype=">u4").reshape(2, 3).T, np.zeros((0, 2)), np.array(7), np.array(["é"])),
    *(np.zeros(1, [("at", "M8[s]")]), torch.arange(3)),
]


def random_state(draw, depth):
    kind = draw.choice([None, list, tuple, collections.deque, dict, dict] if depth else [None])
    if kind is None:
        return draw.choice(LEAVES)
    children = [random_state(draw, depth - 1) for _ in range(draw.randrange(3))]
    keys = draw.sample(["row", "eval", "eval.row", "0", 0, 1, None], len(children))
    return dict(zip(keys, children, strict=True)) if kind is dict else kind(children)


def exactly(x):
    """Equal only for states of the same types and values."""
    if isinstance(x, dict):
        return type(x), {repr(key): exactly(child) for key, child in x.items()}
    if isinstance(x, list | tuple | collections.deque):
        return type(x), list(map(exactly, x))
    return type(x), repr(x), getattr(x, "dtype", None)


@on(2)
def test_any_state_comes_back_in_place_of_a_placeholder(mesh, tmp_path):
    draw, own = random.Random(0), random.Random(1 + mesh.rank)
    saved = {f"state{i}": random_state(draw, 3) for i in range(100)}
    saved[f"rank{mesh.rank}"] = {f"state{i}": random_state(own, 3) for i in range(20)}
    p = fshard.shard(mlp(), mesh)
    fshard.save(tmp_path, {"p": p, "more": saved})
    for placeholder in (None, {}, b"", np.zeros(1), {"gone": {"at": 0}}):
        found = fshard.load(tmp_path, {"p": p, "more": dict.fromkeys(saved, placeholder)})["more"]
        for key, state in saved.items():
            assert exactly(found[key]) == exactly(state), placeholder


@pytest.mark.parametrize("strict", [True, False])
def test_a_fresh_loaders_state_loads_a_used_ones(tmp_path, strict):
    fresh = {"epoch": 0, "rows": {"at": 0, "before": None}, "seed": torch.zeros(1)}
    before = {"shard": (1, 2), "generator": np.random.default_rng(0).bit_generator.state}
    used = {"epoch": 1, "rows": {"at": np.int64(5), "before": before}, "seed": torch.ones(1)}
    fshard.save(tmp_path, {"loader": used})
    found = fshard.load(tmp_path, {"loader": fresh}, strict=strict)
    assert exactly(found) == exactly({"loader": used})


def test_generators_go_on_from_where_they_were(tmp_path):
    numpy, python = np.random.RandomState(0), random.Random(0)
    numpy.randn(3), python.gauss()
    fshard.save(tmp_path, (numpy.get_state(), python.getstate()))
    again = np.random.RandomState(1), random.Random(1)
    states = fshard.load(tmp_path, (again[0].get_state(), again[1].getstate()))
    again[0].set_state(states[0]), again[1].setstate(states[1])
    assert (again[0].randn(), again[1].gauss()) == (numpy.randn(), python.gauss())


@dataclasses.dataclass
class Progress:
    step: int
    best: list


def test_a_placeholder_gives_the_classes(tmp_path):
    def state(*items):
        return {
            "progress": Progress(len(items), list(items)),
            "recent": collections.deque(items, 5),
            "counts": collections.Counter(items),
            "cache": collections.OrderedDict.fromkeys(items, 1),
        }

    fshard.save(tmp_path, saved := state("b", "a"))
    found = fshard.load(tmp_path, state())
    assert exactly(found) == exactly(saved)
    assert (found["recent"].maxlen, list(found["cache"])) == (5, ["b", "a"])
    with refused("Progress", '"progress"', "one such item"):
        fshard.load(tmp_path, dict.fromkeys(saved))


def test_a_template_that_fits_keeps_its_structure_with_or_without_forms(tmp_path):
    saved = {"a": {"eval.loss": 1.5, 0: (1, 2), "eval": {"n": 3}}, "b": [(4,), (5,)]}
    like = {"a": {"eval.loss": 0, 0: (0, 0), "eval": {"n": 0}}, "b": [(0,), (0,)]}
    for forms in (python_state.forms, lambda tree: []):
        with mock.patch.object(python_state, "forms", forms):
            fshard.save(tmp_path, saved)
        assert exactly(fshard.load(tmp_path, like)) == exactly(saved)
        assert fshard.load(tmp_path, {"a": {0: (0, 0)}}, strict=False) == {"a": {0: (1, 2)}}


@on(2)
def test_shards_objects_and_misspelt_keys_are_refused(mesh, tmp_path):
    fshard.save(tmp_path, {"p": fshard.shard(mlp(), mesh), "data": b"1"})
    with refused('lacks "p"'):
        fshard.load(tmp_path, {"p": None, "data": b""}, mesh=mesh)
    with refused('lacks "date"'):
        fshard.load(tmp_path, {"date": b""}, mesh=mesh, strict=False)
    with refused('ndarray at "x"'):
        fshard.save(tmp_path, {"x": np.array([{}])}, mesh=mesh)
    with refused('"x.<numpy array>"', "rank"):
        fshard.save(tmp_path, {"x": np.array([mesh.rank])}, mesh=mesh)


def test_a_pickle_in_place_of_an_array_is_not_run(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]))
    data = torch.tensor(list((tmp_path / "x.npy").read_bytes()), dtype=torch.uint8)
    fshard.save(tmp_path, {"x": {"<numpy array>": data}})
    with refused("damaged"):
        fshard.load(tmp_path, {"x": None})


@on_both(2)
def test_batch_norms_buffers_resume_after_pmean(mesh, tmp_path):
    norm = torch.nn.BatchNorm1d(3).to(mesh.device)
    norm.register_buffer("mask", torch.tensor([True, False], device=mesh.device))
    apply, params, _, fresh = fshard.from_module(norm)
    xs = torch.randn(mesh.size, 4, 3).to(mesh.device)
    buffers = fresh | apply(params, fresh, xs[mesh.rank])[1]
    fshard.save(tmp_path, fshard.pmean(buffers, mesh), mesh=mesh)
    expected = {"running_mean": 0.1 * xs.mean((0, 1)), "running_var": 0.9 + 0.1 * xs.var(1).mean(0)}
    expected |= {"num_batches_tracked": torch.tensor(1), "mask": norm.mask}
    loaded = fshard.load(tmp_path, fresh, mesh=mesh)
    close(loaded, expected, 1e-6)
    assert {x.device for x in loaded.values()} == {mesh.device}

    fshard.save(tmp_path, {"count": fshard.pmean(mesh.rank, mesh)}, mesh=mesh)
    with refused('"count"', "pmean", "pmax"):
        fshard.load(tmp_path, {"count": torch.tensor(0)}, mesh=mesh)
