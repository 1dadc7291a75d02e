"""State whose structure a new process cannot know, such as a loss history or a loader's position.

`load` takes its result's structure from `like`. But a fresh loader's `state_dict()` lacks much of
what a used one has, and a history has grown. So wherever `like` holds no tensor and does not fit
what was saved, it is only a placeholder, and the checkpoint gives the structure.

Mostly the paths of the leaves show that structure. They cannot show a tuple, an empty container, or
a key such as 0 or "eval.loss", so a part with any of these is saved with one more leaf: its form.

    {"seen": [(0, 5)]}  is saved as  seen.0.0 = 0,  seen.0.1 = 5,  and  .<form> =
    '{"dict": [["seen", {"list": [{"tuple": [null, null]}]}]]}'

Bytes and NumPy values are saved as a dict that holds one tensor of bytes, under a key that names
their type. Nothing is pickled, and no class is made from its name.
"""

import bisect
import io
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from fshard.checkpoint import per_rank
from fshard.checkpoint.manifest import Array, Value
from fshard.checkpoint.metadata import Named, named_leaves
from fshard.sharding import pytree
from fshard.sharding.gather import is_sharded
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import is_array
from fshard.utils.errors import FshardError, dtype_name, leaf
from fshard.utils.tensors import raw

FORM = ".<form>"
"""How the path of a form ends."""
_CONTAINERS = (list, tuple, deque, dict, Counter, OrderedDict, defaultdict)


def _read_npy(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "<bytes>": bytes,
    "<numpy array>": _read_npy,
    "<numpy scalar>": lambda data: _read_npy(data)[()],
}


def encoded(tree: Tree) -> Tree:
    """`tree`, with its bytes and NumPy values in tensors."""

    def encode(x: Any) -> Any:
        is_scalar = isinstance(x, np.generic) and not isinstance(x, Value)
        if type(x) is bytes:
            key, data = "<bytes>", x
        elif (is_scalar or type(x) is np.ndarray) and not x.dtype.hasobject:
            np.save(file := io.BytesIO(), x, allow_pickle=False)
            key, data = "<numpy scalar>" if is_scalar else "<numpy array>", file.getvalue()
        else:
            return x
        return {key: torch.from_numpy(np.frombuffer(data, np.uint8).copy())}

    return pytree.map_leaves(encode, tree)


def decoded(tree: Tree) -> Tree:
    """The inverse of `encoded`."""

    def is_encoded(x: Any) -> bool:
        return type(x) is dict and len(x) == 1 and x.keys() <= _DECODERS.keys()

    def decode(x: Any) -> Any:
        ((key, data),) = x.items()
        return _DECODERS[key](bytes(raw(data)))

    leaves, structure = _flatten(tree, is_encoded)
    try:
        return structure.unflatten([decode(x) if is_encoded(x) else x for x in leaves])
    except (ValueError, AttributeError, MemoryError) as error:
        raise _damaged(error) from error


def forms(tree: Tree) -> Named:
    """The leaves to save beside those of `tree`: one for each largest part that needs a form."""

    def is_alike_on_all_ranks(x: Any) -> bool:
        named, _ = named_leaves(x)
        has_rank_keys = type(x) is not list and any(per_rank.owner(p) is not None for p, _ in named)
        return not has_rank_keys and not any(is_sharded(item) for _, item in named)

    parts, structure = _flatten(tree, is_alike_on_all_ranks)
    named = zip(pytree.paths(structure), parts, strict=True)
    found = ((path, _form(x)) for path, x in named if not is_sharded(x))
    return [(path + FORM, json.dumps(form)) for path, form in found if not _is_evident(form)]


def template(like: Tree, saved: Mapping[str, Array | Value], *, strict: bool) -> Tree:
    """`like`, with each placeholder given the structure of what was saved in its place."""
    try:
        known = _Saved(saved, strict)
        return known.fitted(like, "", known.paths)
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise _damaged(error) from error


class _Saved:
    """What a manifest says of its tree's structure."""

    def __init__(self, saved: Mapping[str, Array | Value], strict: bool) -> None:
        self._strict = strict
        self._leaves = {path: x for path, x in saved.items() if not path.endswith(FORM)}
        self._forms: dict[str, Any] = {}
        for path in saved.keys() - self._leaves.keys():
            self._forms.update(_containers(json.loads(str(saved[path])), path.removesuffix(FORM)))
        self.paths = sorted({*self._leaves, *self._forms})

    def fitted(self, like: Any, path: str, within: Collection[str]) -> Any:
        """The template for the part at `path`, to which the saved paths `within` belong."""
        if is_array(like):
            return like
        if isinstance(like, bytes | np.ndarray | np.generic):
            like = None
        children, rebuild = _one_level(like)
        kept = rebuild(list(self._fitted_each(children, path, within).values()))
        # The root's keys say what the user wants, so a misspelt one is an error.
        is_root = not path and like is not None and type(like) is not list
        is_record = bool(children) and type(like) not in _CONTAINERS
        if is_root or is_record or any(map(is_array, pytree.leaves(like))):
            return kept
        saved = {p: self._leaves[p] for p in within if p in self._leaves}
        if not within or not all(map(_is_plain, saved.values())):
            return kept
        if type(like) is not list and self._fits(kept, path, saved):
            return kept
        if path in self._forms:
            return self._built(self._forms[path], like, path)
        return _blank(saved[path]) if path in saved else self._guessed(like, path, within)

    def _fitted_each(
        self, children: Mapping[Any, Any], path: str, within: Collection[str]
    ) -> dict[Any, Any]:
        """Longer keys choose their paths first, so that "eval" does not take "eval.loss"."""
        left, found = set(within), dict(children)
        for key in sorted(children, key=lambda key: -len(str(key))):
            inner = _join(path, key)
            # "/" sorts just after ".", so the paths below `inner` lie between these two.
            start, end = (bisect.bisect_left(self.paths, inner + c) for c in "./")
            own = left.intersection([inner, *self.paths[start:end]])
            left -= own
            found[key] = self.fitted(children[key], inner, own)
        return found

    def _fits(self, like: Any, path: str, saved: Mapping[str, Array | Value]) -> bool:
        ours = {_join(path, p) if p else path: is_array(x) for p, x in named_leaves(like)[0]}
        theirs = {p: isinstance(x, Array) for p, x in saved.items()}
        if not ours or not self._strict:
            return bool(ours) and ours.items() <= theirs.items()
        form = self._forms.get(path)
        return ours == theirs and (not form or len(_children(form)) == len(_one_level(like)[0]))

    def _built(self, form: Any, like: Any, path: str) -> Any:
        """A blank of that form. Where the form has a class, `like` must have an instance."""
        examples, rebuild = _one_level(like)

        def child(key: Any, inner: Any) -> Any:
            last = examples.get(len(examples) - 1) if isinstance(like, list | deque) else None
            return self._built(inner, examples.get(key, last), _join(path, key))

        children = {key: child(key, inner) for key, inner in _children(form)}
        match form:
            case {"list": _}:
                return list(children.values())
            case {"tuple": _}:
                return tuple(children.values())
            case {"deque": _}:
                return deque(children.values(), getattr(like, "maxlen", None))
            case {"dict": _}:
                return _dict_like(like, children)
            case {"tensor": [dtype, shape]}:
                return _blank(Array(dtype, shape, ()))
            case {"class": name} if name != type(like).__name__:
                raise FshardError(
                    f"This checkpoint has a {name!s:.200} at {leaf(path)}. Put one such item in "
                    "that place of `like`. In a list, one serves for all."
                )
            case {"class": _}:
                return rebuild([children.get(key, x) for key, x in examples.items()])
        return None

    def _guessed(self, like: Any, path: str, within: Collection[str]) -> Any:
        """The list or dict that the paths below `path` show."""
        start = len(path) + 1 if path else 0
        keys = {p[start:].partition(".")[0] for p in within}
        examples, _ = _one_level(like)
        if keys == set(map(str, range(len(keys)))):
            items = {i: examples.get(i) for i in range(len(keys))}
            return list(self._fitted_each(items, path, within).values())
        if type(like) is list:
            return like
        entries = {key: examples.get(key) for key in sorted(keys)}
        return _dict_like(like, self._fitted_each(entries, path, within))


def _form(x: Any) -> Any:
    if isinstance(x, Tensor):
        return {"tensor": [dtype_name(x.dtype), list(x.shape)]}
    if type(x) in (list, tuple, deque):
        return {type(x).__name__: list(map(_form, x))}
    if isinstance(x, dict) and all(isinstance(key, Value) for key in x):
        keys = x if isinstance(x, OrderedDict) else sorted(x, key=repr)
        return {"dict": [[key, _form(x[key])] for key in keys]}
    if isinstance(x, Value):
        return None
    children, _ = _one_level(x)
    fields = [[key, _form(child)] for key, child in children.items() if isinstance(key, Value)]
    return {"class": type(x).__name__, "fields": fields}


def _children(form: Any) -> list[tuple[Any, Any]]:
    match form:
        case {"list": items} | {"tuple": items} | {"deque": items}:
            return list(enumerate(items))
        case {"dict": pairs} | {"fields": pairs}:
            return [(key, child) for key, child in pairs]
    return []


def _is_evident(form: Any) -> bool:
    if form is None or "tensor" in form:
        return True
    children = dict(_children(form))
    named = "dict" in form and all(isinstance(key, str) and key.isidentifier() for key in children)
    in_order = "list" in form or (named and list(children) == sorted(children, key=repr))
    return bool(children) and in_order and all(map(_is_evident, children.values()))


def _containers(form: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each container within `form`, by its path."""
    if isinstance(form, dict) and "tensor" not in form:
        yield path, form
    for key, child in _children(form):
        yield from _containers(child, _join(path, key))


def _flatten(tree: Tree, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], pytree.Structure]:
    space = pytree.flatten(tree)[1].namespace
    return optree.tree_flatten(
        tree, lambda x: is_sharded(x) or is_leaf(x), none_is_leaf=True, namespace=space
    )


def _one_level(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    """A container's children by key, and a function that makes it again around others."""
    children, structure = _flatten(node, lambda x: x is not node)
    if structure.is_leaf():
        return {}, lambda _: node
    return dict(zip(structure.entries(), children, strict=True)), structure.unflatten


def _dict_like(like: Any, items: dict[Any, Any]) -> dict[Any, Any]:
    if type(like) is defaultdict:
        return defaultdict(like.default_factory, items)
    return type(like)(items) if type(like) in (Counter, OrderedDict) else items


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_plain(x: Array | Value) -> bool:
    if not isinstance(x, Array):
        return True
    return not x.cuts and isinstance(getattr(torch, x.dtype, None), torch.dtype)


def _blank(x: Array | Value) -> Any:
    if not isinstance(x, Array):
        return None
    return torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="meta")


def _damaged(error: Exception) -> FshardError:
    return FshardError(f"Python state in this checkpoint is damaged ({error}). Use an earlier one.")
