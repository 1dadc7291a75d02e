"""Keeps a plan from changing memory that its caller still has a claim to."""

from collections.abc import Collection, Sequence

from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Program
from fshard.plan.trace.inputs import Arguments
from fshard.sharding.donation import any_donated
from fshard.utils import FshardError


def check_writes(program: Program, arguments: Arguments, donated: Collection[int]) -> None:
    """Raises if the recorded function changes an argument that was not donated."""
    flow = Flow(program)
    for i, value in enumerate(program.inputs[: len(arguments.tensors)]):
        if i not in donated and flow.is_written(value):
            line = next(op.line for op in program.ops if value in map(flow.root, op.written))
            raise FshardError(
                f"{line}: this writes in place to {arguments.name(i)}, and a jit call changes "
                "only what is donated. Write to a clone and return it, or donate the argument."
            )


def check_captured(captured: Sequence[Tensor]) -> None:
    if any_donated(captured):
        raise FshardError(
            "The function closes over a tensor that was donated to a jit call, which has "
            "overwritten it. Pass the new value as an argument, or close over a copy."
        )


def check_no_aliasing(
    arguments: Arguments, captured: Sequence[Tensor], changed: Collection[int]
) -> None:
    """Raises if an input at a `changed` position shares memory with any other."""
    tensors = [*arguments.tensors, *captured]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    if len(set(storages)) == len(storages):
        return
    spans = sorted((x.data_ptr(), _extent(x), i) for i, x in enumerate(tensors) if x.numel())
    reaching: list[tuple[int, int]] = []
    for start, extent, i in spans:
        reaching = [(end, j) for end, j in reaching if end > start]
        for _, j in reaching:
            if i in changed or j in changed:
                one, other = (
                    arguments.name(k) if k < len(arguments.tensors) else "a closed-over tensor"
                    for k in sorted((i, j))
                )
                raise FshardError(
                    f"The memory of {one} is shared with {other}, and one of them is donated or "
                    "written in place. Pass a clone, leave it out of `donate`, or take the view "
                    "inside the function."
                )
        reaching.append((start + extent, i))


def _extent(x: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()
