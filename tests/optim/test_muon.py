import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fshard
from fshard import optim

from support.pool import WORLDS, on_both, slow

SHAPES = {"tall": (7, 5), "wide": (5, 9), "row": (1, 5), "few": (2, 6), "empty": (0, 4)}
RULES = {
    "rows": None,
    "mixed": lambda path, x: {"tall": {"shard": 1}, "row": {}}.get(path, {"shard": 0}),
    "both": lambda path, x: {"replicate": 0, "shard": int(path == "wide")},
}


def draw(shapes=SHAPES):
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


def follow_torch(place, *, jit, lr=0.05, steps=3, **settings):
    """Trains both ways on the same gradients. `place` shards a tree."""
    start = draw()
    theirs = {name: x.clone().requires_grad_() for name, x in start.items()}
    twin = torch.optim.Muon(theirs.values(), **settings)
    muon = optim.muon(lr, **settings)
    params = place(start)
    moments = muon.init(params)
    step = fshard.jit(muon.step, donate=(0, 2)) if jit else muon.step
    for number in range(steps):
        grads = draw()
        for name, x in theirs.items():
            x.grad = grads[name].clone()
        twin.param_groups[0]["lr"] = lr(number) if callable(lr) else lr
        twin.step()
        params, moments = step(params, place(grads), moments)
    assert_close(fshard.gather(params), theirs, rtol=1e-12, atol=1e-12, check_device=False)
    buffers = {name: twin.state[x]["momentum_buffer"] for name, x in theirs.items()}
    assert_close(
        fshard.gather(moments["momentum_buffer"]),
        buffers,
        rtol=1e-12,
        atol=1e-12,
        check_device=False,
    )
    assert moments["step"] == steps
    return params, moments


@pytest.mark.parametrize("jit", [False, True])
@on_both(*WORLDS)
def test_uneven_matrices_get_torchs_whole_matrix_update(mesh, jit):
    follow_torch(functools.partial(fshard.shard, mesh=mesh), jit=jit)


@pytest.mark.parametrize(("rule", "jit"), [("mixed", True), ("both", False)])
@on_both("2x2")
def test_the_update_does_not_depend_on_how_a_matrix_is_cut(mesh, rule, jit):
    follow_torch(functools.partial(fshard.shard, mesh=mesh, rule=RULES[rule]), jit=jit)


@pytest.mark.parametrize(
    "settings",
    [
        {"nesterov": False, "momentum": 0.5, "weight_decay": 0.3},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5)},
        {"eps": 50.0},
        {"lr": lambda step: 0.1 / (1 + step)},
    ],
)
def test_each_setting_means_what_it_does_in_torch(settings):
    torch.manual_seed(0)
    follow_torch(dict, jit=False, **settings)


@pytest.mark.parametrize("jit", [False, True])
@on_both(2)
def test_shards_on_disk_are_updated_and_stay_there(mesh, jit, tmp_path):
    def place(tree):
        return fshard.to_disk(fshard.shard(tree, mesh), tmp_path)

    params, moments = follow_torch(place, jit=jit)
    for x in (params["tall"], moments["momentum_buffer"]["tall"]):
        assert x.local.untyped_storage().filename.startswith(str(tmp_path))


@on_both("sockets 3", slow("2x2"))
def test_ranks_share_the_orthogonalisation_equally(mesh):
    def flops(params):
        muon = optim.muon()
        with FlopCounterMode(display=False) as counter:
            muon.step(params, params, muon.init(params))
        return counter.get_total_flops()

    whole = draw({str(i): (7, 5) for i in range(2 * mesh.size)})
    assert flops(fshard.shard(whole, mesh)) * mesh.size == flops(whole) > 0


@on_both("sockets 3", slow("2x2"))
def test_a_step_can_be_differentiated_though_some_ranks_own_no_matrix(mesh):
    muon, start, grads, aim = optim.muon(0.5, ns_steps=1), *(draw({"w": (7, 5)}) for _ in range(3))

    def after(grads, params):
        updated, _ = muon.step(params, grads, muon.init(params))
        return (fshard.gather(updated)["w"].cpu() * aim["w"]).sum()

    got = fshard.grad(after)(fshard.shard(grads, mesh), fshard.shard(start, mesh))
    expected = torch.func.grad(after)(grads, start)["w"]
    # The cotangents pass through bfloat16.
    assert (fshard.gather(got)["w"].cpu() - expected).norm() < 0.03 * expected.norm()


def test_a_step_changes_no_argument_and_keeps_no_graph():
    params, grads = {"w": torch.nn.Parameter(torch.ones(3, 2))}, {"w": torch.eye(3, 2)}
    muon = optim.muon(0.1)
    moments = muon.init(params)
    updated, _ = muon.step(params, grads, moments)
    assert not updated["w"].requires_grad
    assert params["w"].eq(1).all() and not moments["momentum_buffer"]["w"].any()
    assert_close(grads["w"], torch.eye(3, 2))


@pytest.mark.parametrize("x", [torch.ones(3), torch.ones(2, 2, 2), torch.ones(2, 2) * 1j])
def test_what_is_no_real_matrix_is_refused_with_the_remedy(x):
    with pytest.raises(fshard.FshardError, match=r'leaf "odd".*optim\.partition'):
        optim.muon().init({"w": torch.ones(2, 2), "odd": x})


@pytest.mark.parametrize(
    "bad",
    [{"lr": -1}, {"ns_steps": 100}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "rms"}],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(fshard.FshardError, match=next(iter(bad))):
        optim.muon(**bad)
