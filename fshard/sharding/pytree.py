"""Trees whose leaves are tensors, `Sharded` values and anything else that is no container.

optree does the work. Dataclasses, dict subclasses (a model's output, a tokenizer's batch) and
classes registered with torch's pytree become nodes on first sight, in a namespace of our own.
"""

import dataclasses
import functools
from collections import Counter, OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import optree
from torch import Tensor, nn

from fshard.sharding.sharded import Sharded
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, differences

Tree = Any
Structure = optree.PyTreeSpec

_NAMESPACE = "fshard"


@functools.lru_cache(1)
def _seen(torchs_nodes: int) -> set[type]:
    """The types that have been looked at since a class was last registered with torch."""
    return {Tensor, dict, OrderedDict, defaultdict}


def flatten(tree: Tree, visit: Callable[[Any], None] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure. `visit` is shown every node."""
    seen = _seen(len(torch_compat.pytree_nodes))

    def is_leaf(x: Any) -> bool:
        if type(x) is Sharded:
            return True
        if visit is not None:
            visit(x)
        if type(x) not in seen:
            seen.add(type(x))
            _register_node(type(x))
        return False

    return optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def paths(structure: Structure) -> list[str]:
    """Each leaf's dotted path. Where two would have the same, odd keys such as "a.b" are quoted."""
    keys = structure.paths()
    found = [".".join(map(str, path)) for path in keys]
    if len(set(found)) == len(found):
        return found
    counts, pairs = Counter(found), zip(found, keys, strict=True)
    return [text if counts[text] == 1 else ".".join(map(_quoted, path)) for text, path in pairs]


def _quoted(key: object) -> str:
    return repr(key) if isinstance(key, str) and not key.isidentifier() else str(key)


def items(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path."""
    found, structure = flatten(tree)
    return zip(paths(structure), found, strict=True)


def map_leaves(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    found, structure = flatten(tree)
    return structure.unflatten([fn(x) for x in found])


def replace(tree: Tree, chosen: Callable[[Any], bool], fn: Callable[[list[Any]], Any]) -> Tree:
    """`tree` with its chosen leaves passed through `fn` together; `tree` itself if it has none."""
    found, structure = flatten(tree)
    places = [i for i, x in enumerate(found) if chosen(x)]
    if not places:
        return tree
    for i, x in zip(places, fn([found[i] for i in places]), strict=True):
        found[i] = x
    return structure.unflatten(found)


def flatten_like(tree: Tree, structure: Structure, name: str, like: str) -> list[Any]:
    """The leaves of `tree` (called `name`), which must have the structure of the one `like`."""
    found, other = flatten(tree)
    if other == structure:
        return found
    if other.num_leaves == structure.num_leaves and other.is_prefix(structure):
        # A dict and an OrderedDict with the same keys.
        return structure.flatten_up_to(tree)
    how = differences(dict.fromkeys(paths(structure)), dict.fromkeys(paths(other)))
    how = how or f"is {str(other)[:200]}, not {str(structure)[:200]}"
    raise FshardError(
        f"{name} does not have the structure of {like}: it {how}. Pass trees with the same leaves."
    )


def register_dataclass(node: object) -> None:
    """Registers a dataclass with torch's pytree, so that `torch.func` sees the leaves inside."""
    cls = type(node)
    if _is_record(cls) and cls not in torch_compat.pytree_nodes:
        torch_compat.register_pytree_node(
            cls,
            lambda x: (list(_fields(x).values()), tuple(_fields(x))),
            lambda children, names: _record(cls, names, children),
        )


def _is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and not issubclass(cls, nn.Module | dict)


def _fields(x: Any) -> dict[str, Any]:
    declared = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if hasattr(x, f.name)}
    return declared | getattr(x, "__dict__", {})


def _record(cls: type, names: Iterable[str], children: Iterable[Any]) -> Any:
    # No constructor runs: __post_init__ has had its effect on the fields already.
    made: Any = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(made, name, child)
    return made


def _mapping(cls: type, names: Iterable[str], children: Iterable[Any]) -> Any:
    entries = dict(zip(names, children, strict=True))
    return cls(**entries) if dataclasses.is_dataclass(cls) else cls(entries)


def _register_node(cls: Any) -> None:
    def by_name(entries: Callable[[Any], Any], build: Callable[..., Any]) -> None:
        def split(x: Any) -> Any:
            table = entries(x)
            return list(table.values()), tuple(table), tuple(table)

        register(split, lambda names, children: build(cls, names, children))

    def register(split: Callable[..., Any], join: Callable[..., Any]) -> None:
        optree.register_pytree_node(cls, split, join, namespace=_NAMESPACE)

    if optree.register_pytree_node.get(cls, namespace=_NAMESPACE) is not None:
        return
    if issubclass(cls, dict | UserDict):
        by_name(lambda x: dict(x.items()), _mapping)
    elif _is_record(cls):
        by_name(_fields, _record)
    elif cls in torch_compat.pytree_nodes:
        node = torch_compat.pytree_nodes[cls]
        register(node.flatten_fn, lambda context, kids: node.unflatten_fn(list(kids), context))


def positions(chosen: int | Iterable[int], count: int, name: str) -> tuple[int, ...]:
    """`chosen` as distinct positions among `count` positional arguments."""
    given = tuple(chosen) if isinstance(chosen, Iterable) else (chosen,)
    valid = all(type(i) is int and -count <= i < count for i in given)
    if not valid or len({i % count for i in given}) < len(given):
        raise FshardError(
            f"{name} is {chosen!r}, but the call has {count} positional arguments. "
            "List distinct positions, and pass those arguments by position."
        )
    return tuple(i % count for i in given)


def map_arguments(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    chosen: Callable[[Any], bool],
    fn: Callable[[list[Any]], Iterable[Any]],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Passes the chosen leaves of all arguments through `fn` together. An argument that has none
    is handed on as the very same object."""
    keywords = sorted(kwargs)
    given = [*args, *(kwargs[name] for name in keywords)]
    places = [i for i, x in enumerate(given) if any(map(chosen, leaves(x)))]
    for i, x in zip(places, replace([given[i] for i in places], chosen, fn), strict=True):
        given[i] = x
    named = dict(zip(keywords, given[len(args) :], strict=True))
    return tuple(given[: len(args)]), {name: named[name] for name in kwargs}
