"""`export`: full tensors in one safetensors file, gathered and written a few at a time."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.checkpoint.atomic_io import AtomicFile
from fshard.checkpoint.metadata import agreed_contents, named_leaves
from fshard.checkpoint.safetensors_io import make_header
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import all_or_none, job_wide
from fshard.sharding.gather import gather
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import is_array
from fshard.utils.errors import FshardError
from fshard.utils.paths import StrPath, local_path
from fshard.utils.tensors import meta_like, raw


class Group(NamedTuple):
    """Leaves that are gathered together, and how rank 0 makes tensors of the file from them.

    `outline` has the shapes and dtypes of what `convert` returns.
    """

    leaves: Mapping[str, Any]
    outline: Mapping[str, Tensor]
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict


def export(path: StrPath, tree: Tree, *, mesh: Mesh | None = None) -> None:
    """Writes full tensors as one safetensors file. Every rank must call this, and rank 0 writes.

    The file appears complete or not at all, and no rank holds more than one full tensor at a time.

    Args:
        path: The file.
        tree: Tensors and `Sharded` values. Their paths become the keys.
        mesh: As for `save`.

    Example:
        >>> fshard.export("weights.safetensors", params)
    """
    named = [(name, x) for name, x in named_leaves(tree)[0] if x is not None]
    mesh = job_barrier("export", mesh, named)
    agreed_contents(named, mesh)
    for name, x in named:
        if not is_array(x):
            raise FshardError(
                f'export writes only tensors, and "{name}" is a {type(x).__name__}. '
                "Leave it out, or use fshard.save."
            )
    with all_or_none(mesh, "naming a file"):
        file = local_path(path)
    write_groups(file, [Group({name: x}, {name: meta_like(x)}) for name, x in named], mesh)


def write_groups(path: Path, groups: Sequence[Group], mesh: Mesh) -> None:
    """Gathers, converts and writes each group in turn."""
    with job_wide([mesh]), contextlib.ExitStack() as held, torch.no_grad():
        with all_or_none(mesh, "opening a file"):
            outline = {name: x for group in groups for name, x in group.outline.items()}
            header, order = make_header(outline)
            source = {name: group for group in groups for name in group.outline}
            if mesh.rank == 0:
                temporary = held.enter_context(AtomicFile(path))
                temporary.write(header)
        ready: dict[str, Tensor] = {}
        for i, name in enumerate(order):
            if i == 0 or source[name] is not source[order[i - 1]]:
                ready.clear()
                ready = gather(dict(source[name].leaves))
                with all_or_none(mesh, "converting a tensor"):
                    ready = source[name].convert(ready) if mesh.rank == 0 else {}
            with all_or_none(mesh, "writing a tensor"):
                if mesh.rank == 0:
                    temporary.write(raw(ready.pop(name)))
        with all_or_none(mesh, "publishing a file"), held:
            if mesh.rank == 0:
                temporary.commit()
