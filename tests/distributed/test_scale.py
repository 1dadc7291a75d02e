"""What a rank does for a step does not grow with the number of ranks."""

import math
import os
import random
import signal
import time
from unittest import mock

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fshard
from fshard.core import packing
from fshard.core.comm_op import CommOp
from fshard.core.layout import make_layout
from fshard.distributed import transport
from fshard.distributed.agreement import consistency, links
from fshard.distributed.transport import c10d
from fshard.distributed.transport.base import Work

from support.oracle import planned, refused
from support.pool import expecting_a_death, on, run, slow

MIB = 2**20


@pytest.mark.parametrize("seed", range(40))
def test_each_slot_holds_its_ranks_chunk(seed):
    pick = random.Random(seed)
    axes = {name: pick.randint(1, 5) for name in "abc"[: pick.randint(1, 3)]}
    shape = [pick.randint(1, 11) for _ in range(pick.randint(1, 3))]
    dims = {name: pick.randrange(len(shape)) for name in axes}
    layout = make_layout(fshard.abstract_mesh(axes), "", shape, dims)
    whole = (
        torch.arange(1.0, 1 + math.prod(shape)).view(shape[::-1]).permute(*range(len(shape))[::-1])
    )
    slots = torch.zeros(layout.mesh.size, *packing.slot_shape(layout, shape))
    pairs = packing.matching_views(layout, whole, slots)
    for x, slot in pairs:
        slot.copy_(x)

    parts = [whole]
    for name, size in axes.items():
        empty = [[x.narrow(dims[name], 0, 0)] * size for x in parts]
        chunks = ([*x.chunk(size, dims[name]), *none] for x, none in zip(parts, empty, strict=True))
        parts = [part for pieces in chunks for part in pieces[:size]]
    for slot, part in zip(slots, parts, strict=True):
        assert torch.equal(packing.filled(slot, part.shape), part) and slot.sum() == part.sum()
    assert len(pairs) <= 2 ** len(axes)


class Counted(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def operators(kind, ranks):
    """For a bucket of an even leaf, an uneven one and one that is split on its last dim."""
    mesh = fshard.abstract_mesh({"shard": ranks}, device="meta")
    shapes = {(4096,): 0, (2051, 3): 0, (5, 2051): 1}
    layouts = tuple(make_layout(mesh, "", shape, {"shard": dim}) for shape, dim in shapes.items())
    xs = [torch.empty(shape, device="meta") for shape in shapes]
    if kind == "all_gather":
        xs = [at.local_view(x).contiguous() for at, x in zip(layouts, xs, strict=True)]
    with mock.patch.object(c10d, "_launch", lambda *_, **__: Work.ready([])), Counted() as seen:
        transport.start(CommOp(kind, mesh, layouts, torch.float32), xs).wait()
    return seen.count


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter"])
def test_packing_takes_the_same_operators_at_any_size(kind):
    assert 0 < operators(kind, 1024) <= operators(kind, 8) < 70


def test_muon_takes_no_more_operators_for_more_ranks():
    def steps(ranks):
        muon, params = fshard.optim.muon(), planned([torch.empty(2051, 8, device="meta")], ranks)
        return len(fshard.jit(muon.step).plan(params, params, muon.init(params))._steps)

    assert steps(1024) <= steps(8)


@pytest.mark.parametrize(
    ("device", "ranks", "mib", "given", "expected"),
    [
        ("cpu", 1024, 1, None, 4),
        ("meta", 8, 1, None, 32),
        ("meta", 8, 16, None, 256),  # A sixteenth of the model.
        ("meta", 8, 128, None, 512),
        ("meta", 256, 1, None, 128),
        ("meta", 4096, 16, None, 1024),
        ("meta", 1024, 1, 4 * MIB, 4),
    ],
)
def test_the_default_bucket_follows_device_model_and_ranks(device, ranks, mib, given, expected):
    params = planned(
        [torch.empty(mib * MIB // 4, device="meta") for _ in range(256)], ranks, device
    )
    schedule = fshard.Schedule(prefetch=2, **({"bucket_bytes": given} if given else {}))
    step = fshard.jit(fshard.fsdp(lambda ws: [w.sum() for w in ws]), schedule=schedule)
    assert max(c.nbytes for c in step.plan(params).collectives) == expected * MIB


def connections():
    return {(c.laddr, c.raddr) for c in psutil.Process().net_connections() if c.raddr}


def agreeing(mesh, pipes):
    """The connections that a new mesh opens, and the messages of one agreement."""
    os.environ["FSHARD_SHARED_MEMORY"] = str(int(pipes))
    before, link = connections(), links.PipeLink if pipes else links.SocketLink
    fresh = fshard.make_mesh({"a": 2, "b": mesh.size // 2})
    with mock.patch.object(link, "send", autospec=True, side_effect=link.send) as send:
        consistency.agree(fresh, [("the test", "this")], "")
    opened, odd = len(connections() - before), mesh.rank == mesh.size - 1
    with refused(f"this on rank 0 but that on rank {mesh.size - 1}"):
        consistency.agree(fresh, [("the test", "that" if odd else "this")], "")
    assert consistency.all_gather_json(fresh, [mesh.rank % 3]) == [
        [rank % 3] for rank in range(mesh.size)
    ]
    assert [consistency.on_any_rank(fresh, "it", x) for x in (False, odd, True)] == [
        False,
        True,
        True,
    ]
    return opened, send.call_count


@pytest.mark.slow
@pytest.mark.parametrize("pipes", [False, True])
def test_a_rank_agrees_with_three_others_at_most(pipes):
    most = [tuple(map(max, *run(ranks, agreeing, pipes))) for ranks in (2, 4, 8, 16)]
    assert most == [(1, 1), (3, 6), (3, 6), (3, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("late", [slow(0), 2, slow(7)])
@pytest.mark.parametrize("pipes", [False, slow(True)])
@on(8)
def test_a_late_rank_is_named_by_ranks_that_are_not_its_neighbours(mesh, late, pipes):
    os.environ["FSHARD_SHARED_MEMORY"] = str(int(pipes))
    hasty = fshard.make_mesh(timeout=5)
    if mesh.rank != late:
        time.sleep(0 if mesh.rank == 5 else 0.5)  # So its own timeout is the first to end.
        for _ in range(2):
            with refused(f"Rank {late} did not arrive", "5 seconds"):
                fshard.psum(1, hasty)
    consistency.agree(mesh, [], "")


def surviving(mesh, folder):
    fshard.psum(1, mesh)
    if mesh.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(fshard.FshardError) as raised:
        consistency.agree(mesh, [], "")
    (folder / str(mesh.rank)).write_text(str(raised.value))


@pytest.mark.slow
@pytest.mark.parametrize("world", [8, slow("sim 8")])
def test_a_dead_rank_is_named_by_all(world, tmp_path):
    with expecting_a_death(rank=2):
        run(world, surviving, tmp_path)
    assert [file.read_text()[:16] for file in tmp_path.iterdir()] == ["Rank 2 has ended"] * 7
