"""A custom schedule pass, which limits prefetching by bytes instead of by a number of buckets.

The interface is experimental. fshard checks that the result computes what was recorded.
"""

import functools
from collections import deque

import torch
from torch import Tensor

import fshard
from fshard.plan.experimental import Op, Program, Start, Wait


def prefetch_bytes(budget: int, program: Program) -> Program:
    """Starts each all-gather as early as it can, in order, with up to `budget` bytes in flight."""
    inputs = set(program.inputs)

    def size(start: Op) -> int:
        return sum(start.comm.sizes(start.reads))

    def is_movable(op: Op) -> bool:
        gathers = isinstance(op.target, Start) and op.comm.kind == "all_gather"
        return gathers and inputs.issuperset(op.reads)

    waiting, flying, ops = deque(filter(is_movable, program.ops)), {}, []

    def begin() -> None:
        ops.append(start := waiting.popleft())
        flying[start.outs[0]] = size(start)

    for op in program.ops:
        while waiting and sum(flying.values()) + size(waiting[0]) <= budget:
            begin()
        if waiting and op is waiting[0]:  # This weight is needed now, whatever the budget.
            begin()
        elif not is_movable(op):
            ops.append(op)
        if isinstance(op.target, Wait):
            flying.pop(op.reads[0], None)
    return program.running(ops)


def loss(layers: list[Tensor], x: Tensor) -> Tensor:
    for weight in layers:
        x = torch.tanh(x @ weight)
    return x.square().mean()


def main(mesh: fshard.Mesh) -> list[tuple[fshard.Plan, list[Tensor]]]:
    torch.manual_seed(0)
    params = fshard.shard([torch.randn(32, 32) / 6 for _ in range(6)], mesh)
    x = torch.randn(mesh.size, 8, 32, device=mesh.device)[mesh.rank]
    results = []
    for passes in [(), (functools.partial(prefetch_bytes, 3 * 32 * 32 * 4),)]:
        schedule = fshard.Schedule(prefetch=0, bucket_bytes=0, passes=passes)
        gradient = fshard.jit(fshard.grad(fshard.fsdp(loss)), schedule=schedule)
        results.append((gradient.plan(params, x), fshard.gather(gradient(params, x))))
    return results


if __name__ == "__main__":
    (before, _), (after, _) = fshard.launch(main, ranks=2)[0]
    print(before.diff(after))
