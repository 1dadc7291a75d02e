"""A bucket as GPUs send it, whose large tensors travel alone and whose others are packed."""

import os
import random
from unittest import mock

import torch

import fshard
from fshard.core.comm_op import CommOp
from fshard.core.layout import make_layout
from fshard.distributed import transport
from fshard.distributed.connections import connections
from fshard.distributed.transport import c10d

from support.pool import on, slow
from support.simulator import nccl

SHAPES = [(48, 4), (50, 4), (24, 16), (7,), (5, 3), (1, 9), (12,), (3, 40), (0, 2)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def chunk(x, mesh, dim):
    return [*x.chunk(mesh.size, dim), *[x.narrow(dim, 0, 0)] * mesh.size][mesh.rank]


def on_hosts(mesh, count):
    return mock.patch.object(connections(mesh), "hosts", [i % count for i in range(mesh.size)])


@on("sim 2", "c10d 2", *map(slow, ["sim 1", "sim 3", "sim 4", "c10d 3", "c10d 4"]))
def test_any_bucket_gives_the_values_of_one_process(mesh):
    transport.connect([mesh])
    pick, own = random.Random(0), random.Random(mesh.rank)
    for _ in range(40):
        shapes = pick.choices(SHAPES, k=pick.randint(1, 6))
        dims = [pick.choice([0, 0, 0, len(shape) - 1]) for shape in shapes]
        layouts = tuple(map(lambda s, d: make_layout(mesh, "", s, {"shard": d}), shapes, dims))
        dtype, hosts = pick.choice(DTYPES), pick.choice([1, 2])
        terms = [torch.randint(-9, 9, (mesh.size, *shape)).to(dtype) for shape in shapes]
        # Ranks may differ in strides, and in which casts their plans have folded.
        given, strided = own.choice([dtype, torch.bfloat16]), own.random() < 0.3

        def operand(x):
            x = x.to(mesh.device, given)
            return torch.stack([x, x], -1)[..., 0] if strided else x.contiguous()

        def check(kind, xs, expected):
            comm = CommOp(kind, mesh, layouts, dtype, kind != "all_gather")
            with (
                mock.patch.multiple(c10d, LATENCY_BYTES=64, _FEW_HOPS=mesh.size),
                on_hosts(mesh, hosts),
            ):
                results = transport.start(comm, xs).wait()
            for result, wanted in zip(results, expected, strict=True):
                assert result.is_contiguous() and result.dtype == dtype
                assert torch.equal(result.cpu(), wanted)
                result.fill_(torch.nan)  # No other result, and no operand, may show this.
            assert not any(x.isnan().any() for x in xs)

        means = [(x.double().sum(0) / mesh.size).to(dtype) for x in terms]
        shards = [operand(chunk(x[0], mesh, dim)) for x, dim in zip(terms, dims, strict=True)]
        check("all_gather", shards, [x[0] for x in terms])
        fulls = [operand(x[mesh.rank]) for x in terms]
        check("reduce_scatter", fulls, map(chunk, means, [mesh] * len(dims), dims))
        check("all_reduce", [x.to(dtype) for x in fulls], means)


@on("sim 2", slow("sim 3"), slow("sim 2x2"))
def test_narrow_floats_travel_as_they_are_within_a_host_and_are_summed_in_float32(mesh):
    # In bfloat16, 256 + 1 is 256. So any sum that rounds on its way loses the small terms.
    terms = torch.tensor([256.0, 1, 1, 1][: mesh.size], dtype=torch.bfloat16)
    x, total = terms[mesh.rank].repeat(96, 8).to(mesh.device), terms.double().sum()
    params = fshard.shard(torch.ones(96, 8), mesh, rule=lambda *_: dict.fromkeys(mesh.names, 0))
    grad = fshard.grad(fshard.cast(fshard.fsdp(lambda w: (w * x).sum()), torch.bfloat16))

    def largest_message(f, expected):
        f()
        nccl.calls.clear()
        result = f()
        assert torch.equal(result.cpu(), expected.bfloat16().to(result.dtype).expand(result.shape))
        return max(call.nbytes for call in nccl.calls)

    for wrap in (lambda f: f, fshard.jit):
        for hosts, nbytes in ((1, x.nbytes), (2, 2 * x.nbytes)):
            step, psum = wrap(grad), wrap(lambda x: fshard.psum(x, mesh))
            with on_hosts(mesh, hosts):
                assert largest_message(lambda: step(params).local, total / mesh.size) == nbytes
                assert largest_message(lambda: psum(x), total) == nbytes


@on("sim 2")
def test_a_job_learns_which_ranks_share_a_host(mesh):
    for host, together in (("one", True), (str(mesh.rank), False)):
        with mock.patch.dict(os.environ, NCCL_HOSTID=host):
            hosts = connections(fshard.make_mesh(device=mesh.device)).hosts
        assert (hosts[0] == hosts[1]) == together


def test_a_plan_counts_16_bits_within_a_host_and_32_between_hosts():
    def sent(axes, dtype):
        tensor = fshard.abstract_mesh(axes, device="meta")["tensor"]
        x = torch.empty(1024, 1024, dtype=dtype, device="meta")
        return fshard.jit(lambda x: fshard.psum(x, tensor)).plan(x).collectives[0].sent_bytes

    within, between = {"data": 8, "tensor": 4}, {"tensor": 4, "data": 8}
    assert 2 * sent(within, torch.bfloat16) == sent(within, torch.float32) > 0
    assert sent(between, torch.bfloat16) == sent(between, torch.float32)
