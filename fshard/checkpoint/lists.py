"""Lists that grow during a run, such as a history of losses.

`like` cannot give the form of such a list, so the checkpoint must. Mostly the paths of its leaves
show it. They cannot show a tuple, an empty container, or a key such as 0 or "eval.loss", so a list
with any of these is saved with one more leaf: its form, in JSON.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fshard.checkpoint.manifest import Array, Value
from fshard.checkpoint.metadata import Named, named_leaves
from fshard.sharding import pytree
from fshard.sharding.gather import is_sharded
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import is_array
from fshard.utils.errors import FshardError, dtype_name, leaf

FORM = ".<form>"
"""How the path of that leaf ends."""


def forms(tree: Tree) -> Named:
    """The leaves to save beside those of `tree`."""
    named, _ = _cut_at_lists(tree, without=is_sharded)
    found = ((path, _form(x)) for path, x in named if type(x) is list)
    return [(path + FORM, json.dumps(form)) for path, form in found if not _is_evident(form)]


def grown(like: Tree, saved: Mapping[str, Array | Value]) -> Tree:
    """`like`, with each list that holds no tensor given the form in which it was saved."""

    def as_saved(path: str, items: list[Any]) -> Any:
        if path in stated:
            return _built(stated[path], items, path)
        prefix = f"{path}." if path else ""
        within = {k.removeprefix(prefix): x for k, x in saved.items() if k.startswith(prefix)}
        return _resized(items, within)

    named, structure = _cut_at_lists(like, without=is_array)
    texts = {path.removesuffix(FORM): str(x) for path, x in saved.items() if path.endswith(FORM)}
    try:
        stated = dict(pair for path, x in texts.items() for pair in _lists(json.loads(x), path))
        return structure.unflatten(as_saved(p, x) if type(x) is list else x for p, x in named)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FshardError(
            f"The form of a list in this checkpoint is damaged ({error}). Use an earlier one."
        ) from error


def _cut_at_lists(tree: Tree, *, without: Callable[[Any], bool]) -> tuple[Named, pytree.Structure]:
    """As `named_leaves`, but a list is a leaf if `without` is true of nothing in it."""

    def is_leaf(x: Any) -> bool:
        return is_sharded(x) or (type(x) is list and not any(map(without, pytree.leaves(x))))

    space = pytree.flatten(tree)[1].namespace
    leaves, structure = optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=space)
    return list(zip(pytree.paths(structure), leaves, strict=True)), structure


def _form(x: Any) -> Any:
    if isinstance(x, Value):
        return None
    if isinstance(x, Tensor):
        return {"tensor": [dtype_name(x.dtype), list(x.shape)]}
    if type(x) in (list, tuple):
        return {type(x).__name__: list(map(_form, x))}
    if isinstance(x, dict) and all(isinstance(key, Value) for key in x):
        return {"dict": [[key, _form(x[key])] for key in sorted(x, key=repr)]}
    return {"class": type(x).__name__}


def _children(form: Any) -> list[tuple[Any, Any]]:
    match form:
        case {"list": items} | {"tuple": items}:
            return list(enumerate(items))
        case {"dict": pairs}:
            return [(key, child) for key, child in pairs]
    return []


def _is_evident(form: Any) -> bool:
    if form is None or "tensor" in form:
        return True
    children = dict(_children(form))
    named = "dict" in form and all(isinstance(key, str) and key.isidentifier() for key in children)
    return bool(children) and (named or "list" in form) and all(map(_is_evident, children.values()))


def _lists(form: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each list within `form`, by its path."""
    if isinstance(form, dict) and "list" in form:
        yield path, form
    for key, child in _children(form):
        yield from _lists(child, f"{path}.{key}" if path else str(key))


def _built(form: Any, like: Any, path: str) -> Any:
    """A blank of that form. No class is made from its name, so `like` must have an instance."""

    def example(key: Any) -> Any:
        if isinstance(like, list | tuple) and like and type(key) is int:
            return like[min(key, len(like) - 1)]
        return like.get(key) if isinstance(like, dict) else None

    children = {key: _built(child, example(key), path) for key, child in _children(form)}
    match form:
        case {"list": _}:
            return list(children.values())
        case {"tuple": _}:
            return tuple(children.values())
        case {"dict": _}:
            return children
        case {"tensor": [dtype, shape]}:
            return torch.empty(shape, dtype=getattr(torch, dtype, dtype), device="meta")
        case {"class": name} if name != type(like).__name__:
            raise FshardError(
                f"The list at {leaf(path)} was saved with a {name!s:.200} in it. Put one such item "
                "in that list of `like`, and the others take its form."
            )
        case {"class": _}:
            return like
    return None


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
    """Lists and dicts with these paths."""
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
