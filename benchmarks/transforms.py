"""What each transform saves, measured on two ranks.

python -m benchmarks.transforms [--directory DIR]

DIR needs 5 GiB free, on a real disk.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import fshard
from benchmarks import gauges
from benchmarks.workloads import Block, Decoder, Workload, batch
from fshard.cli import llama
from fshard.core.comm_op import CommOp
from fshard.distributed import transport
from fshard.distributed.transport.base import Work
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree

MIB = 2**20
SIZE = Workload(vocabulary=256, width=128, layers=12, heads=4, rows=8, length=256)


def setting(mesh: fshard.Mesh, **options: Any) -> tuple[Callable[..., Tensor], Tree, Tensor]:
    torch.manual_seed(0)
    apply, params, _, buffers = fshard.from_module(Decoder(SIZE), **options)
    return (
        lambda p, x: apply(p, buffers, x)[0],
        fshard.shard(params, mesh),
        batch(SIZE, 0, mesh.rank),
    )


def recomputation(mesh: fshard.Mesh) -> Iterator[str]:
    ways = {
        "jit": lambda f: fshard.jit(fshard.grad(f)),
        "fshard.grad": fshard.grad,
        "torch.func.grad": torch.func.grad,
    }
    for name, way in ways.items():
        peaks = []
        for remat in ((), (Block,)):
            loss, *args = setting(mesh, remat=remat)
            step = functools.partial(way(fshard.fsdp(loss)), *args)
            step()
            peaks.append(gauges.allocated(step) / MIB)
        plain, less = peaks
        yield f"remat under {name}: peak {plain:.0f} to {less:.0f} MiB, {less / plain:.2f}"


def bytes_of(step: Callable[..., Any], kind: str, *args: Any) -> int:
    """The bytes of full tensors in the collectives of one kind that a step starts."""
    sizes, start = [], transport.start

    def noting(comm: CommOp, xs: Sequence[Tensor]) -> Work:
        sizes.extend(comm.sizes(xs) if comm.kind == kind else ())
        return start(comm, xs)

    transport.start = noting
    try:
        fshard.jit(step)(*args)
    finally:
        transport.start = start
    return sum(sizes)


def traffic(mesh: fshard.Mesh) -> Iterator[str]:
    loss, params, tokens = setting(mesh)
    full, narrow = (
        bytes_of(fshard.grad(fshard.fsdp(f)), "all_gather", params, tokens[:1])
        for f in (loss, fshard.cast(loss, torch.bfloat16))
    )
    yield f"cast: gathers {full / MIB:.1f} to {narrow / MIB:.1f} MiB, {narrow / full:.2f}"
    model = sum(x.shape.numel() * 4 for x in params.values())
    for reduce in ("each", "once"):
        step = fshard.accumulate(fshard.fsdp(loss), 4, reduce=reduce)
        times = bytes_of(step, "reduce_scatter", params, tokens) / model
        yield f'accumulate of 4, reduce="{reduce}": the model is reduced {times:g} times'


def measure(mesh: fshard.Mesh) -> list[str]:
    return [*recomputation(mesh), *traffic(mesh)]


def from_disk(mesh: fshard.Mesh, directory: str) -> tuple[int, int, list[float]]:
    """The bytes of state, this rank's peak over an idle process's, and the losses."""
    idle = gauges.resident("VmRSS")
    config = llama.Config(vocabulary=2048, width=1024, layers=14, heads=8)
    shapes, structure = pytree.flatten(llama.shapes(config))
    torch.manual_seed(0)
    fulls = (torch.randn(x.shape) / 50 if x.ndim > 1 else torch.ones(x.shape) for x in shapes)
    params = structure.unflatten(fshard.to_disk(fshard.shard(x, mesh), directory) for x in fulls)
    adamw = fshard.optim.adamw(1e-4)
    loss = fshard.offload(fshard.fsdp(functools.partial(llama.loss, config)))

    def train(params: Tree, moments: Tree, tokens: Tensor) -> tuple[Tree, Tree, Tensor]:
        value, grads = fshard.value_and_grad(loss)(params, tokens[:, :-1], tokens[:, 1:])
        return *adamw.step(params, grads, moments), value

    step, moments, losses = fshard.jit(train, donate=(0, 1)), adamw.init(params), []
    for number in range(4):
        tokens = batch(SIZE._replace(rows=1, length=64), number, mesh.rank)
        params, moments, value = step(params, moments, tokens)
        losses.append(round(value.item(), 2))
    return 3 * sum(x.nbytes for x in shapes), gauges.resident() - idle, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory")
    options = parser.parse_args()
    print("\n".join(fshard.launch(measure, ranks=2, device="cpu")[0]), flush=True)
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        (state, first, losses), (_, second, _) = fshard.launch(
            from_disk, directory, ranks=2, device="cpu"
        )
    print(
        f"to_disk: {state / MIB:.0f} MiB of parameters and AdamW state train in "
        f"{(first + second) / MIB:.0f} MiB over two idle processes, "
        f"{(first + second) / state:.2f}; losses {losses}"
    )


if __name__ == "__main__":
    main()
