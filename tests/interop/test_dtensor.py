"""State moves to and from real FSDP2 and torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import fshard
from fshard import FshardError

from support.pool import on, run, slow


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on(slow(1), "sockets 3", slow("2x2"))
def test_weights_and_gradients_pass_between_fsdp2_and_fshard(mesh):
    names, sizes = zip(*mesh.axes, strict=True)
    grid = init_device_mesh("cpu", sizes, mesh_dim_names=names if len(names) > 1 else None)
    theirs = fully_shard(model(0), mesh=grid)
    taken = fshard.from_dtensor(theirs.state_dict())
    assert_equal(fshard.gather(taken), model(0).state_dict())

    apply, params, _, _ = fshard.from_module(model(1))
    params = fshard.shard(params, mesh)
    assert all(taken[name].layout == x.layout for name, x in params.items())
    theirs.load_state_dict(fshard.to_dtensor(params, mesh=grid))
    assert_equal(fshard.gather(taken), model(0).state_dict())

    batch = torch.randn(4, 3) + mesh.rank
    theirs(batch).square().mean().backward()
    grads = fshard.from_dtensor({n: x.grad for n, x in theirs.named_parameters()}, mesh=mesh)
    ours = fshard.grad(fshard.fsdp(lambda p: apply(p, {}, batch)[0].square().mean()))(params)
    torch.testing.assert_close(fshard.gather(grads), fshard.gather(ours))


CUTS = {"rows": {"shard": 0}, "columns": {"shard": 1}, "copies": {}}
CUTS |= {"grid": {"replicate": 1, "shard": 0}, "nested": {"replicate": 0, "shard": 0}}


def wholes(mesh):
    torch.manual_seed(0)
    tree = {name: torch.randn(5, 2) for name in CUTS}

    def rule(path, x):
        return {axis: dim for axis, dim in CUTS[path].items() if axis in mesh.names}

    return tree, fshard.shard(tree, mesh, rule=rule)


@on("sockets 3", "2x2", "1x2", "2x1")
def test_any_cut_is_the_dtensor_that_torch_would_make(mesh):
    tree, shards = wholes(mesh)
    converted = fshard.to_dtensor([fshard.to_host(shards), "kept"])
    for name, x in converted[0].items():
        assert_equal(x.full_tensor(), tree[name])
        own = distribute_tensor(tree[name], x.device_mesh, x.placements)
        assert_equal(x.to_local().flatten(), own.to_local().flatten())
    back, kept = fshard.from_dtensor(converted)
    for x in converted[0].values():
        x.zero_()
    assert kept == "kept" and all(back[name].layout == x.layout for name, x in shards.items())
    assert_equal(fshard.gather([back, shards]), [tree, tree])


def save_with_torch(mesh, folder):
    dcp.save(fshard.to_dtensor(wholes(mesh)[1]), checkpoint_id=folder)


def load_with_torch(mesh, folder):
    tree, shards = wholes(mesh)
    state = fshard.to_dtensor(fshard.tree.map(torch.zeros_like, shards))
    dcp.load(state, checkpoint_id=folder)
    assert_equal(fshard.gather(fshard.from_dtensor(state)), tree)


def test_torchs_checkpoints_are_written_and_read_at_other_world_sizes(tmp_path):
    run("2x2", save_with_torch, tmp_path)
    run(3, load_with_torch, tmp_path)


@on(1)
def test_a_world_of_one_needs_no_process_group(mesh):
    dist.destroy_process_group()
    tree, shards = wholes(fshard.make_mesh(device="cpu"))
    converted = fshard.to_dtensor(shards)
    assert_equal({name: x.full_tensor() for name, x in converted.items()}, tree)
    assert fshard.from_dtensor(converted)["rows"].layout == shards["rows"].layout


@on(4)
def test_a_mesh_is_made_for_a_grid_that_has_none_and_other_grids_are_refused(mesh):
    grid, whole = init_device_mesh("cpu", (2, 2)), torch.randn(5, 3)
    x = distribute_tensor(whole, grid, [Shard(1), Shard(0)])
    converted = fshard.from_dtensor(x)
    assert dict(converted.layout.mesh.axes) == {"replicate": 2, "shard": 2}
    assert_equal(fshard.gather(converted), whole)
    with pytest.raises(FshardError, match="same sizes"):
        fshard.from_dtensor(x, mesh=mesh)
    with pytest.raises(FshardError, match="same sizes"):
        fshard.to_dtensor(fshard.shard(whole, mesh), mesh=grid)


@on(2)
def test_a_dtensor_that_is_no_chunk_of_a_whole_is_refused_on_every_rank(mesh, tmp_path):
    grid = init_device_mesh("cpu", (2,))
    with pytest.raises(FshardError, match=r'"x".*Redistribute'):
        fshard.from_dtensor({"x": DTensor.from_local(torch.ones(2), grid, [Partial()])})
    part = torch.ones(1 + 2 * mesh.rank)
    lopsided = DTensor.from_local(part, grid, [Shard(0)], shape=torch.Size([4]), stride=(1,))
    with pytest.raises(FshardError, match=r"torch\.chunk"):
        fshard.from_dtensor(lopsided)
    with pytest.raises(FshardError, match="from_dtensor"):
        fshard.save(tmp_path, lopsided)
