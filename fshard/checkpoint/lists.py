"""Lists that grow during a run, such as a history of losses."""

from collections.abc import Mapping
from typing import Any

import optree
import torch

from fshard.checkpoint.manifest import Array, Value
from fshard.checkpoint.metadata import named_leaves
from fshard.sharding import Tree, is_array, pytree
from fshard.sharding.gather import is_sharded


def grown(like: Tree, saved: Mapping[str, Array | Value]) -> Tree:
    """`like`, with each list that holds no tensor given the form in which it was saved."""

    def is_open(x: Any) -> bool:
        return type(x) is list and not any(map(is_array, pytree.leaves(x)))

    space = pytree.flatten(like)[1].namespace
    leaves, structure = optree.tree_flatten(
        like, lambda x: is_sharded(x) or is_open(x), none_is_leaf=True, namespace=space
    )
    for i, path in enumerate(pytree.paths(structure)):
        if type(leaves[i]) is list:
            prefix = f"{path}." if path else ""
            within = {k.removeprefix(prefix): x for k, x in saved.items() if k.startswith(prefix)}
            leaves[i] = _resized(leaves[i], within)
    return structure.unflatten(leaves)


def _resized(items: list[Any], saved: Mapping[str, Array | Value]) -> list[Any]:
    """The items that `like` has keep their own containers. A list of shards cannot grow."""
    found = _blank(saved) if all(_is_plain(x) for x in saved.values()) else None
    if not isinstance(found, list):
        return items
    pairs = zip(items, found, strict=False)
    kept = [ours if _paths(ours) == _paths(theirs) else theirs for ours, theirs in pairs]
    return [*kept, *found[len(kept) :]]


def _paths(tree: Tree) -> dict[str, bool]:
    return {path: is_array(x) for path, x in named_leaves(tree)[0]}


def _is_plain(x: Array | Value) -> bool:
    is_tensor = isinstance(x, Array) and isinstance(getattr(torch, x.dtype, None), torch.dtype)
    return not isinstance(x, Array) or (is_tensor and not x.cuts)


def _blank(saved: Mapping[str, Array | Value], depth: int = 0) -> Any:
    """Lists and dicts with these paths. Tuples were stored as lists are."""
    if list(saved) == [""]:
        x = saved[""]
        if isinstance(x, Array):
            return torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="meta")
        return x
    children: dict[str, dict[str, Array | Value]] = {}
    for path, x in saved.items():
        key, _, rest = path.partition(".")
        children.setdefault(key, {})[rest] = x
    if not children or depth > 32:
        return None
    made = {key: _blank(some, depth + 1) for key, some in children.items()}
    is_list = made.keys() == set(map(str, range(len(made))))
    return [made[str(i)] for i in range(len(made))] if is_list else made
