"""fshard against the real FSDP2 and FSDP1, across the product of options."""

import itertools
import random

import pytest
import torch

from fshard.cli.diff.models import Data, stack
from fshard.cli.diff.search import AXES, USUAL_AXES, matrix
from fshard.testing import assert_matches, compare

from support.pool import on

BF16 = {"dtype": torch.bfloat16}


def subject(mesh):
    return stack(("attention", "dropout"), 5, Data(steps=2), mesh)


def label(cell):
    return ",".join(f"{name}={value}" for name, value in cell.items()) or "defaults"


def nbytes(report, side, kind):
    return sum(one.nbytes for one in report.collectives[side] if one.kind == kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    "peer, cell",
    [
        ("fsdp2", {"remat": True, "offload": "host", "prefetch": 2, "optimizer": "adamw"}),
        ("fsdp1", {"microbatches": 2, "reduce": "once", "reshard": False, "clip": 0.1, **BF16}),
        ("ddp", {"microbatches": 3, "reduce": "once", "remat": True, "optimizer": "momentum"}),
        ("single", {"offload": "disk", "clip": 0.1, "evaluate_first": 1, **BF16}),
    ],
    ids=lambda x: x if isinstance(x, str) else label(x),
)
@on("sockets 3")
def test_each_peer_agrees_with_options_combined(mesh, peer, cell):
    assert assert_matches(*subject(mesh), mesh, peer=peer, jit=True, **cell).steps == 2


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["fsdp2", "fsdp1"])
@on("2x2")
def test_hybrid_mesh_agrees_and_both_sides_reduce_across_replicas(mesh, peer):
    report = assert_matches(*stack(["linear"], 5, Data(2), mesh), mesh, peer=peer, clip=0.1)
    assert all(nbytes(report, side, "all_reduce") > 100 for side in ("fshard", peer))


@pytest.mark.parametrize("narrow_reduce", [False, True])
@on(2)
def test_both_orders_of_cast_agree_with_mixed_precision_policy(mesh, narrow_reduce):
    # Far tighter than one rounding to bfloat16, so the dtype of the reduction must match too.
    options = {"narrow_reduce": narrow_reduce, "tolerance": 1e-5, "jit": True, **BF16}
    make_model, *rest = stack(["linear", "linear"], 6, Data(2), mesh)
    report = assert_matches(make_model, *rest, mesh, **options)
    stored = sum(x.nbytes for x in make_model().parameters())
    assert nbytes(report, "fshard", "reduce_scatter") == stored // (2 if narrow_reduce else 1)


@pytest.mark.slow
@on(2)
def test_accumulation_agrees_with_set_requires_gradient_sync(mesh):
    made = stack(["linear", "linear"], 6, Data(2, rows=7), mesh)
    each, once = (
        assert_matches(*made, mesh, microbatches=3, reduce=reduce, jit=True)
        for reduce in ("each", "once")
    )
    for side in ("fshard", "fsdp2"):
        assert nbytes(each, side, "reduce_scatter") == 3 * nbytes(once, side, "reduce_scatter") > 0


def check_cell(mesh, peer, cell):
    report = compare(*subject(mesh), mesh, peer=peer, **{"jit": True, **cell})
    assert report.ok, str(report)


def cells(axes, fixed):
    """CI runs a seeded sample. FSDP1 cannot offload without a GPU, so those cells are skipped."""
    pick, cases = random.Random(0), []
    for peer, cell in itertools.product(("fsdp2", "fsdp1"), matrix(axes, fixed)):
        if peer == "fsdp1" and cell.get("offload"):
            marks = [pytest.mark.long, pytest.mark.skip(reason="FSDP1's offload needs a GPU")]
        else:
            marks = [pytest.mark.slow if pick.random() < SHARE_IN_CI else pytest.mark.long]
        cases.append(pytest.param(peer, cell, id=f"{peer}-{label(cell)}", marks=marks))
    return cases


SHARE_IN_CI = 0.15
OTHER_AXES = [axis for axis in AXES if axis not in USUAL_AXES]


@pytest.mark.parametrize(("peer", "cell"), cells(USUAL_AXES, {}))
@on(2)
def test_the_matrix_is_clean(mesh, peer, cell):
    check_cell(mesh, peer, cell)


@pytest.mark.parametrize(("peer", "cell"), cells(OTHER_AXES, {"reshard": False}))
@on("2x2")
def test_the_other_axes_are_clean_on_a_hybrid_mesh(mesh, peer, cell):
    check_cell(mesh, peer, cell)
