"""A bucket as GPUs send it, whose large tensors travel alone and whose others are packed."""

import random
from unittest import mock

import torch

from fshard.core.comm_op import CommOp
from fshard.core.layout import make_layout
from fshard.distributed import transport
from fshard.distributed.transport import c10d

from support.pool import on, slow

SHAPES = [(48, 4), (50, 4), (24, 16), (7,), (5, 3), (1, 9), (12,), (3, 40), (0, 2)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def chunk(x, mesh, dim):
    return [*x.chunk(mesh.size, dim), *[x.narrow(dim, 0, 0)] * mesh.size][mesh.rank]


@on("sim 2", "c10d 2", *map(slow, ["sim 1", "sim 3", "sim 4", "c10d 3", "c10d 4"]))
def test_any_bucket_gives_the_values_of_one_process(mesh):
    transport.connect([mesh])
    pick, own = random.Random(0), random.Random(mesh.rank)
    for _ in range(40):
        shapes = pick.choices(SHAPES, k=pick.randint(1, 6))
        dims = [pick.choice([0, 0, 0, len(shape) - 1]) for shape in shapes]
        layouts = tuple(map(lambda s, d: make_layout(mesh, "", s, {"shard": d}), shapes, dims))
        dtype = pick.choice(DTYPES)
        terms = [torch.randint(-9, 9, (mesh.size, *shape)).to(dtype) for shape in shapes]
        # Ranks may differ in strides, and in which casts their plans have folded.
        given, strided = own.choice([dtype, torch.bfloat16]), own.random() < 0.3

        def operand(x):
            x = x.to(mesh.device, given)
            return torch.stack([x, x], -1)[..., 0] if strided else x.contiguous()

        def check(kind, xs, expected):
            comm = CommOp(kind, mesh, layouts, dtype, kind != "all_gather")
            with mock.patch.multiple(c10d, LATENCY_BYTES=64, _FEW_HOPS=mesh.size):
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
