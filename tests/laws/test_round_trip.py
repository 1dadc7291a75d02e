"""The Round trip law, and what `shard` accepts."""

import collections
import dataclasses
import itertools
import pickle

import optree
import pytest
import torch

import fshard
from fshard.distributed.transport import p2p, shared_memory

from support.oracle import MODES, autograd, close, randn, refused
from support.pool import WORLDS, on_both, run, slow
from support.samples import random_rule, random_tree

WIRES = ["shared", "packed", "direct"]


def same_bits(ours, expected):
    for name, x in expected.items():
        assert (ours[name].shape, ours[name].dtype) == (x.shape, x.dtype), name
        assert ours[name].tolist() == x.tolist(), name


@pytest.mark.parametrize(
    ("world", "wire"),
    [
        *itertools.product([1, 2], WIRES),
        *itertools.starmap(slow, itertools.product([3, 4, "2x2"], WIRES)),
        ("sim 3", "native"),
        *(slow(f"sim {world}", "native") for world in (1, 2, 4, "2x2", "3x3")),
        *(slow(f"c10d {world}", "native") for world in (2, 3, "2x2")),
    ],
)
def test_gather_undoes_shard_and_scatter_is_the_mean(world, wire):
    run(world, round_trips, wire)


def round_trips(mesh, wire):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_memory, "MOST_BYTES", 2**20 if wire == "shared" else -1)
        if wire == "direct":
            patch.setattr(p2p, "direct_bytes", lambda mesh: 1)
        for seed in range(4):
            rule, mode = random_rule(seed, mesh) if seed else None, MODES[seed % 2]
            tree = random_tree(seed)
            sharded = fshard.shard(tree, mesh, rule=rule)
            same_bits(mode(fshard.gather)(sharded), tree)
            same_bits({name: fshard.gather(x) for name, x in sharded.items()}, tree)

            trees = [random_tree(10 * r, [torch.float64]) for r in range(mesh.size)]
            like = fshard.shard(trees[0], mesh, rule=rule)
            mean = {name: sum(t[name] for t in trees) / mesh.size for name in like}
            close(mode(fshard.scatter)(trees[mesh.rank], like), mean)
            close({n: fshard.scatter(trees[mesh.rank][n], x) for n, x in like.items()}, mean)

            # Even an empty write to an operand would cut it out of autograd's graph.
            operands = [x.local for x in sharded.values()]
            versions = [x._version for x in operands]
            fshard.gather(sharded), [fshard.gather(x) for x in sharded.values()]
            assert [x._version for x in operands] == versions


@on_both(slow(2), "sockets 3", slow("2x2"))
def test_a_bucket_of_small_even_tensors_takes_the_same_values(mesh):
    def rule(path, x):
        return {axis: int(path) - 1 for axis, _ in mesh.axes}

    trees = [[randn(12, 12, 12, seed=r + i).mT for i in range(3)] for r in range(mesh.size)]
    sharded = fshard.shard(trees[0], mesh, rule=rule)
    assert all(x.layout.is_even for x in sharded)
    close(sharded, trees[0], 0)
    mean = [sum(terms) / mesh.size for terms in zip(*trees, strict=True)]
    close(fshard.scatter(trees[mesh.rank], sharded), mean)


@on_both(*WORLDS)
def test_parts_are_torch_chunks_in_storage_of_their_own(mesh):
    tree, line = random_tree(0), mesh["shard"]
    for name, x in fshard.shard(tree, mesh).items():
        whole = tree[name]
        assert (x.shape, x.ndim, x.dtype) == (whole.shape, whole.ndim, whole.dtype)
        chunks = whole.chunk(line.size) if whole.ndim else [whole] * line.size
        part = chunks[line.rank] if line.rank < len(chunks) else whole[:0]
        assert x.local.shape == part.shape and x.local.tolist() == part.tolist()
        assert x.local.untyped_storage().nbytes() == part.nbytes
        assert not part.numel() or x.local.data_ptr() != part.data_ptr()


@on_both("sockets 3")
def test_a_narrow_mean_does_not_overflow_on_the_way(mesh):
    big = {"cut": torch.full((5,), 6e4, dtype=torch.half), "scalar": torch.tensor(6e4).half()}
    close(fshard.scatter(big, fshard.shard(big, mesh)), big, 0)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Block:
    weight: torch.Tensor
    bias: torch.Tensor | None = None


@on_both(2)
def test_every_kind_of_container_is_a_tree(mesh):
    a, b, c = (randn(3, 2, seed=i) for i in range(3))
    seen = []
    tree = {"z": [Block(a)], "a": Pair((b,), None), "o": collections.OrderedDict(k=c)}
    sharded = fshard.shard(tree, mesh, rule=lambda path, x: seen.append(path) or {"shard": 1})
    assert sorted(seen) == ["a.0.0", "o.k", "z.0.weight"]
    assert list(sharded) == ["z", "a", "o"]

    loss = fshard.fsdp(lambda t: (t["z"][0].weight * t["a"].left[0] * t["o"]["k"]).sum())
    for gradient in (torch.func.grad, fshard.grad, lambda f: fshard.jit(fshard.grad(f))):
        if gradient is torch.func.grad:  # torch's pytree takes None for a leaf.
            block = sharded["z"][0]
            grads = gradient(lambda w: loss(sharded | {"z": [w]}))(Block(block.weight, a))
            close(grads.weight, b * c)
        else:
            grads = gradient(loss)(sharded)
            close([grads["z"][0].weight, grads["a"].left[0]], [b * c, a * c])
            assert grads["z"][0].bias is None


@on_both(2)
def test_sharded_is_an_immutable_node_of_both_pytrees(mesh):
    whole = randn(5, 3, seed=0)
    x = fshard.shard(whole, mesh)
    close(optree.tree_map(lambda t: t * 2, x), whole * 2)
    close(torch.utils._pytree.tree_map(lambda t: t * 2, x), whole * 2)
    with pytest.raises(AttributeError, match="immutable"):
        x.layout = None
    with refused("not a tensor", "fshard.fsdp"):
        torch.relu(x)
    copy = pickle.loads(pickle.dumps(x))
    assert copy.shape == (5, 3) and torch.equal(copy.local, x.local)
    with refused("has no processes"):
        fshard.gather(copy)


@on_both(2)
def test_a_mask_built_from_ndim_is_the_same_after_sharding(mesh):
    tree = random_tree(0)
    mask = {name: x.ndim > 1 for name, x in tree.items()}
    assert fshard.tree.map(lambda x: x.ndim > 1, fshard.shard(tree, mesh)) == mask


@on_both(4)
def test_awkward_shapes_get_their_gradients(mesh):
    tree = random_tree(3, [torch.float64])

    def loss(t):
        return sum(x.sin().sum() for x in t.values())

    for mode in MODES:
        close(
            mode(fshard.value_and_grad(fshard.fsdp(loss)))(fshard.shard(tree, mesh)),
            autograd(loss, tree),
        )


@on_both(2)
def test_bad_input_names_the_leaf(mesh):
    w = torch.ones(4, 2)
    with refused('"a.w"', "no axis 'model'"):
        fshard.shard({"a": {"w": w}}, mesh, rule=lambda path, x: {"model": 0})
    with refused('"w"', "no dim 2"):
        fshard.shard({"w": w}, mesh, rule=lambda path, x: {"shard": 2})
    for twin in (w, w.detach(), w.t()):
        with refused('"embed"', '"head"', "same tensor"):
            fshard.shard({"embed": w, "head": twin}, mesh)
    with refused('"w"', "meta device"):
        fshard.shard({"w": w.to("meta")}, mesh)
    with refused("needs 3 ranks", "has 2"):
        fshard.make_mesh({"shard": 3})
    with refused("no axis 'model'"):
        mesh["model"]
    like = fshard.shard({"w": w}, mesh)
    with refused('"w"', "twice"):
        fshard.shard(like, mesh)
    with refused('lacks "w"', 'extra "v"'):
        fshard.scatter({"v": w}, like)
    with refused('"w"', r"\(4, 2\)"):
        fshard.scatter({"w": w.t()}, like)
    with refused('"w"', "elementwise"):
        fshard.tree.map(torch.sum, like)
    with refused('"w"', "plain tensor"):
        fshard.tree.map(torch.add, like, {"w": w})
    with refused('"w"', '"plain"'):
        fshard.tree.norm(like | {"plain": w})
    with refused("fshard.scatter"):
        torch.func.grad(lambda x: fshard.shard(x, mesh).local.sum())(w)
