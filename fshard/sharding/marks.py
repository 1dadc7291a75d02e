"""Marks that tell `jit`'s check of axes what no operator shows.

A mark is an operation of the recording that nothing reads, so no plan keeps it. `plan/axes` has
the check.
"""

import sys
import traceback
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fshard.core.context import recorder
from fshard.core.layout import Layout, Placements
from fshard.core.mesh import Mesh
from fshard.utils import torch_compat

MarkKind = Literal["varying", "block", "loss", "in step", "forward", "backward"]


@dataclass(frozen=True)
class Mark:
    """What holds of a tensor along the axes of `mesh`.

    - "varying": the user says that it is meant to differ.
    - "block": it is this rank's block of the leaf `name`, whose `dims` those axes split.
    - "loss": it is being differentiated.
    - "in step": the plan itself checks that these are equal, and makes the generators equal.
    - "forward", "backward": that side of the `autograd.Function` `name` gives it to a collective.
    """

    kind: MarkKind
    mesh: Mesh | None
    name: str = ""
    dims: Placements = ()

    def __call__(self) -> None:
        """As the target of an operation, it does nothing."""


def mark(kind: MarkKind, mesh: Mesh | None, *xs: Tensor, name: str = "") -> None:
    if (active := recorder.get()) is not None:
        active.mark(Mark(kind, mesh, name), list(map(torch_compat.bare, xs)))


def mark_block(x: Tensor, layout: Layout) -> None:
    """For a gathered weight, which is only a block if `local=` has left it some axes."""
    if layout.parent is not None and (active := recorder.get()) is not None:
        dims = tuple(pair for pair in layout.parent.placements if pair[0] not in layout.mesh.names)
        mesh = layout.parent.mesh[tuple(dict(dims))]
        active.mark(Mark("block", mesh, layout.path, dims), [torch_compat.bare(x)])


def mark_by_hand(x: Tensor, mesh: Mesh, *, mean: bool) -> None:
    """For the operand of a collective, if the user has taken its derivative out of our hands."""
    if recorder.get() is None:
        return
    side, name = _running_function()
    if side == "forward":
        mark("forward", mesh, x, name=name)
    elif torch_compat.in_backward() and not mean:  # A mean of cotangents changes no gradient.
        mark("backward", mesh, x, name=name)
    elif name:
        mark("backward", mesh, name=name)


def _running_function() -> tuple[str, str]:
    """The side and the name of the innermost `autograd.Function` that is running, if one is."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_filename == torch.autograd.function.__file__ and "apply" in code.co_name:
            if "cls" in frame.f_locals:
                return "forward", frame.f_locals["cls"].__name__
            # These are the suffixes that autograd and torch.func give the class of its node.
            node = type(frame.f_locals["self"]).__name__
            return "backward", node.removesuffix("Backward").removesuffix("Generated")
    return "", ""
