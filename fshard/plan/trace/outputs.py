"""Takes a recorded function's result apart, and puts it together again from a plan's outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fshard.core.layout import Layout
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.sharding import pytree
from fshard.sharding.pytree import Structure, Tree
from fshard.sharding.sharded import Sharded
from fshard.utils import torch_compat
from fshard.utils.object_graph import reachable

Builder = Callable[[Iterator[Any], Sequence[Any]], Any]
"""Makes one leaf, from the outputs that are left and the leaves of the arguments."""


@dataclass(frozen=True)
class Results:
    structure: Structure
    builders: tuple[Builder, ...]
    layouts: tuple[Layout | None, ...]
    """For each output, its layout if it is a shard."""

    @property
    def has_shards(self) -> bool:
        return any(self.layouts)

    def build(self, outputs: Iterator[Any], arguments: Sequence[Any]) -> Tree:
        return self.structure.unflatten([make(outputs, arguments) for make in self.builders])


def outline(result: Tree) -> tuple[Results, list[Any]]:
    """How to rebuild `result`, and the tensors and symbolic numbers that it takes."""
    leaves, structure = pytree.flatten(result)
    builders, outputs = [], list[Any]()
    layouts: dict[int, Layout] = {}
    for x in leaves:
        if isinstance(x, Sharded):
            layouts[len(outputs)] = x.layout
            builders.append(_sharded(x.layout))
            outputs.append(x.local_tensor)
        elif isinstance(x, (Tensor, *SYMBOLIC)):
            builders.append(_next)
            outputs.append(x)
        else:
            inside = reachable(x, (torch_compat.FakeTensor, *SYMBOLIC))
            builders.append(_object(x, inside))
            outputs += inside
    of_outputs = tuple(map(layouts.get, range(len(outputs))))
    return Results(structure, tuple(builders), of_outputs), outputs


def _next(outputs: Iterator[Any], arguments: Sequence[Any]) -> Any:
    return next(outputs)


def _sharded(layout: Layout) -> Builder:
    if layout.tree_id >= 0:
        return lambda outputs, _: Sharded(next(outputs), layout)
    place, split = -1 - layout.tree_id, (layout.placements, layout.global_tail)

    def build(outputs: Iterator[Any], given: Sequence[Any]) -> Sharded:
        source = given[place].layout
        if (source.placements, source.global_tail) == split:
            return Sharded(next(outputs), source.offloaded_to(layout.offload))
        return Sharded(next(outputs), dataclasses.replace(layout, tree_id=source.tree_id))

    return build


def _object(template: object, inside: Sequence[Any]) -> Builder:
    """An object that is no pytree, such as a model's cache, is copied around its real tensors."""
    if not inside:
        return lambda outputs, _: template
    return lambda outputs, _: copy.deepcopy(template, {id(x): next(outputs) for x in inside})
