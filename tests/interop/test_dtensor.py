"""State moves to and from real FSDP2 and torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import fshard
from fshard import FshardError

from support.pool import on, run, slow
from support.training import ROOT, python_blocks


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


def tied_and_normed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 5))
    net[2].weight = net[0].weight
    net[1].weight.requires_grad_(False)
    return net.double()


def rate(steps):
    return 0.1 / (1 + steps)


def train_with_fsdp2(mesh, folder):
    """Saves after three steps, and takes two more. All ranks have the same batch."""
    net = fully_shard(tied_and_normed(), mesh=init_device_mesh("cpu", (mesh.size,)))
    groups = [
        {"params": [net[0].weight]},
        {"params": [net[1].bias, net[2].bias], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups)
    for steps, x in enumerate(torch.randn(5, 4, 5).double()):
        if steps == 3:
            state = dict(zip(("model", "optimizer"), get_state_dict(net, adamw), strict=True))
            dcp.save(state, checkpoint_id=folder)
        for group in adamw.param_groups:
            group["lr"] = rate(steps)
        (net(x) - x).square().mean().backward()
        adamw.step()
        adamw.zero_grad()
    weights = {name: x.full_tensor().detach() for name, x in net.named_parameters()}
    return weights | dict(net.named_buffers())


def go_on_with_fshard(mesh, folder):
    (block,) = [x for x in python_blocks(ROOT / "docs" / "migrating.md") if "def from_dcp" in x]
    scope = {"torch": torch, "dcp": dcp, "fshard": fshard, "mesh": mesh}
    exec(block.partition("\n\n\n")[0], scope)
    apply, params, frozen, buffers = fshard.from_module(tied_and_normed())
    batches = torch.randn(5, 4, 5).double()
    params, frozen = fshard.shard((params, frozen), mesh)
    groups = {"weight": fshard.optim.adamw(rate), "bias": fshard.optim.adamw(rate, weight_decay=0)}
    adamw = fshard.optim.partition(groups, lambda path, _: path.partition(".")[2])
    moments = {"groups": {}}
    for name in groups:
        group = {path: x for path, x in params.items() if path.endswith(name)}
        group, rest, own = scope["from_dcp"](folder, group, frozen | buffers)
        params, moments["groups"][name], moments["step"] = params | group, own, own["step"].clone()
    frozen, buffers = ({name: rest[name] for name in tree} for tree in (frozen, buffers))

    def loss(params, frozen, x):
        output, changed = apply(params | frozen, buffers, x)
        return (output - x).square().mean(), changed

    for x in batches[3:]:
        grads, changed = fshard.grad(fshard.fsdp(loss), has_aux=True)(params, frozen, x)
        params, moments = adamw.step(params, grads, moments)
        buffers |= changed
    return fshard.gather(params | frozen | buffers)


@pytest.mark.slow
def test_the_manuals_recipe_continues_an_fsdp2_run_on_other_ranks(tmp_path):
    theirs, _ = run(2, train_with_fsdp2, tmp_path)
    for ours in run(3, go_on_with_fshard, tmp_path):
        torch.testing.assert_close(ours, theirs)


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
