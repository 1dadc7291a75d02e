"""First attempts of someone who comes from plain PyTorch: each is right, or told the real cause."""

import optree
import pytest
import torch

import fshard

from support.oracle import MODES, autograd, batches, close, mlp, mlp_loss, over, randn, refused
from support.pool import on, on_both, slow


@on_both(2, slow("2x2"))
def test_backward_on_marked_shards_trains_as_plain_pytorch(mesh):
    xs = batches(mesh)
    for mark in (optree.tree_map, fshard.tree.map):
        for lazy in (False, True):
            theirs = optree.tree_map(torch.nn.Parameter, mlp())
            ours = mark(lambda x: x.detach().requires_grad_(), fshard.shard(mlp(), mesh))
            sgd = torch.optim.SGD(optree.tree_leaves([ours, theirs]), 0.1)
            for _ in range(2):
                fshard.fsdp(mlp_loss, lazy=lazy)(ours, xs[mesh.rank]).backward()
                over(mlp_loss, xs)(theirs).backward()
            close(*optree.tree_map(lambda x: x.grad, (ours, theirs)))
            sgd.step()
            close(ours, theirs)


@on(2)
def test_from_local_refuses_a_parameter_whose_gradient_would_be_scaled(mesh):
    w = fshard.shard(randn(4, 4, seed=0), mesh)
    for leaf in (torch.nn.Parameter(w.local), w.local.clone().requires_grad_()):
        with refused("2 times the gradient", "optree.tree_map"):
            fshard.from_local(leaf, w)
        with torch.no_grad():
            close(fshard.from_local(leaf, w), randn(4, 4, seed=0))
    for grad in (fshard.grad, torch.func.grad):
        by_law = grad(lambda x: fshard.gather(fshard.from_local(x, w)).sum())(w.local)
        close(by_law, autograd(lambda x: mesh.size * x.sum(), w.local)[1])


@on_both(2)
def test_an_uneven_collective_names_the_users_shapes(mesh):
    x = torch.ones(4 - 2 * mesh.rank, 6, device=mesh.device)
    modes = (*MODES, lambda f: fshard.jit(f, dynamic=lambda path, x: [0]))
    for collective in (fshard.all_gather, fshard.psum_scatter, fshard.all_to_all, fshard.psum):
        for mode in modes:
            with refused(r"\(4, 6\).* on rank 0 but .*\(2, 6\)", "pad") as caught:
                mode(lambda x: collective(x, mesh))(x)
            assert "sharded" not in str(caught.value)
    with refused("dim 0 on rank 0", "dim 1 on rank 1"):
        fshard.all_gather(torch.ones(2, 2), mesh, dim=mesh.rank)


@pytest.mark.parametrize(
    ("dynamic", "advice"),
    [
        (None, r'dynamic=lambda path, x: \[1\] if path == "0.ids" else \[\]'),
        (lambda path, x: [1] if path == "ids" else [], r'dynamic\("0.ids", x\) returns \[\]'),
        (lambda path, x: 0, r'varies in dims \[1\], but dynamic\("0.ids", x\) returns 0'),
    ],
)
def test_a_size_that_varies_is_told_its_path_and_dim(dynamic, advice):
    step = fshard.jit(lambda batch: batch["ids"].sum(), dynamic=dynamic)
    with pytest.warns(fshard.FshardWarning, match=advice):
        assert [step({"ids": torch.ones(2, n)}) for n in range(2, 6)] == [4, 6, 8, 10]


def test_other_changes_are_not_blamed_on_dynamic():
    dtypes = torch.int32, torch.int64, torch.float32, torch.float64
    for values, advice in [
        ([torch.ones(2, 2, dtype=dtype) for dtype in dtypes], "Each dtype"),
        ([torch.ones(shape) for shape in [(3, 3), (1, 3), (3, 1), (1, 1)]], "sizes of 0 and 1"),
        ([1, 2, torch.ones(2, 2), 3.0], "as a tensor"),
    ]:
        step = fshard.jit(lambda x: torch.ones(()) * x, dynamic=lambda path, x: [0, 1])
        with pytest.warns(fshard.FshardWarning, match=advice) as seen:
            list(map(step, values))
        assert "dynamic" not in str(seen[0].message)
    for wrong in (True, False, [1], {"0.ids": 1}):
        with refused("Pass a function", "lambda path"):
            fshard.jit(torch.sum, dynamic=wrong)


@on_both(2)
def test_buffers_that_one_fsdp_call_changed_serve_the_next(mesh):
    """As a GAN's discriminator is called on real data and then on fake, within one loss."""
    model = torch.nn.BatchNorm1d(5).to(mesh.device, torch.float64)
    apply, params, _, fresh = fshard.from_module(model)
    p, xs = fshard.shard(params, mesh), batches(mesh)
    for x in xs:
        ((model(x) + 1).pow(3).sum() + (model(2 * x) + 1).pow(3).sum()).div(mesh.size).backward()

    def twice(p, forward):
        first, changed = forward(p, fresh, xs[mesh.rank])
        second, _ = forward(p, fresh | changed, 2 * xs[mesh.rank])
        return (first + 1).pow(3).sum() + (second + 1).pow(3).sum()

    for lazy in (False, True):
        grads = fshard.grad(twice)(p, fshard.fsdp(apply, lazy=lazy))
        close(grads, {name: x.grad for name, x in model.named_parameters()})
