"""`local=`: a leaf's block along some axes, as a `Sharded` over the other axes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fshard.core.context import grad_context
from fshard.core.layout import AxisNames, Layout
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError

LocalAxes = AxisNames | Callable[[str, Sharded], AxisNames]
"""The axes to leave ungathered, or a function that names them for each leaf."""


def checked_local(local: LocalAxes) -> LocalAxes:
    """`local` as a function or a tuple, which can be read more than once."""
    if callable(local):
        return local
    if not isinstance(local, Iterable):
        raise FshardError(
            f"local is {local!r}. Pass an axis name, several, or a function (path, leaf) -> names."
        )
    return (local,) if isinstance(local, str) else tuple(local)


def blocks(tree: Tree, local: LocalAxes) -> Tree:
    """`tree`, with each `Sharded` leaf as this rank's block along the axes in `local`."""
    if not (local := checked_local(local)):
        return tree
    leaves, structure = pytree.flatten(tree)
    if not any(isinstance(x, Sharded) for x in leaves):
        return tree

    def block(path: str, x: Sharded) -> Sharded:
        names = local(path, x) if callable(local) else local
        names = [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        layout = x.layout.local_block_layout(names)
        grad_context.get().on_local(frozenset(names))
        return Sharded(x.local_tensor, layout)

    named = zip(pytree.paths(structure), leaves, strict=True)
    return structure.unflatten(block(path, x) if isinstance(x, Sharded) else x for path, x in named)


def possible_blocks(layout: Layout) -> list[Layout]:
    """`layout`, and that of each block which `local=` could make of it."""
    axes = [axis for axis, size in layout.shards.axes if size > 1]
    choices = (frozenset(c) for n in range(len(axes)) for c in itertools.combinations(axes, n + 1))
    found = (layout.local_block_layout(local) for local in choices if not layout.interleaved(local))
    return [layout, *found]


def argument_blocks(
    args: Sequence[Any], kwargs: Mapping[str, Any], local: LocalAxes
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with each `Sharded` leaf as this rank's block along the `local` axes."""
    return [blocks(x, local) for x in args], {name: blocks(x, local) for name, x in kwargs.items()}
