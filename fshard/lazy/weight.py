"""The tensor that a lazy function is given for a weight. It has no memory.

Its views have none either, nor has what is cheaply computed from weights alone, by the rule in
`utils/recomputable.py`. Such a tensor holds a recipe, which any other operator runs. Autograd saves
the tensor, and not what the recipe gave, so backward gathers and computes again by itself.

A computed tensor may be written, as in `codes.float().mul_(scales)`. If the rule covers the write,
the recipe gets one more step. Otherwise the tensor gets real memory for the rest of its life.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fshard.lazy.call import LazyCall
from fshard.lazy.order import Key
from fshard.utils import dispatch, recomputable, torch_compat
from fshard.utils.errors import FshardError, dtype_name

aten = torch.ops.aten
View = Callable[[Tensor], Tensor]

_ALIASES = (aten.detach.default, aten.alias.default)
_FLAG_VIEWS = (aten._conj.default, aten._neg_view.default)
_FEW = 2**12
"""A result with fewer elements is computed at once. Saving it costs less than a recipe does."""


class Meta(NamedTuple):
    """A tensor without its values: the arguments of `as_strided`, and a dtype."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "Meta":
        return Meta(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def dense(shape: tuple[int, ...], dtype: torch.dtype) -> "Meta":
        return Meta.of(torch.empty(shape, dtype=dtype, device="meta"))

    def tensor(self) -> Tensor:
        endless = torch.empty(2**56, dtype=self.dtype, device="meta")
        return endless.as_strided(self.shape, self.stride, self.offset)


def _replaced(x: Any, cls: type, change: Callable[[Any], Any]) -> Any:
    """An operator's argument, with `change` applied to each `cls` in it. Lists become tuples."""
    if isinstance(x, cls):
        return change(x)
    return tuple(_replaced(y, cls, change) for y in x) if type(x) in (list, tuple) else x


def _run(op: Any, args: Any, kwargs: Any, cls: type, change: Callable[[Any], Any]) -> Any:
    keywords = {name: _replaced(x, cls, change) for name, x in kwargs.items()}
    return op(*_replaced(args, cls, change), **keywords)


@functools.lru_cache(maxsize=4096, typed=True)
def _predicted(op: Any, /, *args: Any, **kwargs: Any) -> Meta | list[Meta]:
    result = _run(op, args, kwargs, Meta, Meta.tensor)
    return Meta.of(result) if isinstance(result, Tensor) else list(map(Meta.of, result))


def _after(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The `Meta` of what an operator would give, or a list of them."""
    return _run(functools.partial(_predicted, op), args, kwargs, Tensor, Meta.of)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a tensor from the weights `keys`, in so many `steps`."""

    make: Callable[[], Tensor]
    keys: tuple[Key, ...]
    steps: int = 0

    @staticmethod
    def gathering(call: LazyCall, key: Key) -> "Recipe":
        return Recipe(functools.partial(call.full, key), (key,))

    def fresh(self) -> Tensor:
        """The tensor, in memory that may be written."""
        return self.make() if self.steps else self.make().clone()


@dataclass(eq=False)
class Memory:
    """What a lazy tensor shares with its views. `value` is its real memory, once it has some."""

    recipe: Recipe
    numel: int
    writable: bool
    value: Tensor | None = None


class LazyWeight(Tensor):
    """Stands for the result of a recipe, put through some `views`."""

    __torch_function__ = torch_compat.no_torch_function

    call: LazyCall
    memory: Memory
    views: tuple[View, ...]
    held: Tensor | None
    """Its values, once it has had to keep them."""

    def __new__(
        cls, call: LazyCall, meta: Meta, memory: Memory, views: tuple[View, ...] = ()
    ) -> "LazyWeight":
        made: LazyWeight = torch_compat.wrapper_subclass(
            cls, *meta[:3], dtype=meta.dtype, device=call.mesh.device
        )
        made.call, made.memory, made.views, made.held = call, memory, views, None
        return made

    @staticmethod
    def of(call: LazyCall, meta: Meta, recipe: Recipe, *, writable: bool) -> "LazyWeight":
        return LazyWeight(call, meta, Memory(recipe, math.prod(meta.shape), writable))

    def gathered(self) -> Tensor:
        if self.requires_grad and not _is_for_gradients():
            _hurry(self.grad_fn)
        if self.held is not None:
            return self.held
        memory = self.memory
        if memory.value is not None:
            return _viewed(memory.value, self.views)
        if memory.recipe.steps and self.numel() < memory.numel:  # As in a loop over experts.
            return _viewed(self.call.computed(memory.recipe.make), self.views)
        return _viewed(memory.recipe.make(), self.views)

    def _hold(self) -> Tensor:
        """Gives it values that last. If they may be written, its views share them."""
        if self.held is None:
            if self.memory.writable and self.memory.value is None:
                self.memory.value = self.memory.recipe.fresh()
            self.held = self.gathered().detach()
        return self.held

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if written := [x for x in dispatch.written(op, args, kwargs) if type(x) is LazyWeight]:
            return _write(op, args, kwargs, written)
        if _is_composite_view(op):  # Inference mode leaves these whole, and they may copy.
            return op.decompose(*args, **kwargs)
        if op.is_view or op is aten._unsafe_view.default:
            if _has_recipe(args[0]) and op not in _FLAG_VIEWS:
                return args[0]._view(op, args[1:], kwargs)
        elif (result := _deferred(op, args, kwargs)) is not None:
            return result
        return _run(op, args, kwargs, LazyWeight, LazyWeight.gathered)

    def _view(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch.is_inference_mode_enabled() and not self.is_inference():
            with torch.inference_mode(False):  # A view shares its base's version counter.
                return self._view(op, args, kwargs)

        def view(x: Tensor) -> Any:
            return op(x, *args, **kwargs)

        def child(meta: Meta, *views: View) -> LazyWeight:
            return LazyWeight(self.call, meta, self.memory, (*self.views, *views))

        meta = _after(op, (self, *args), kwargs)
        if isinstance(meta, list):
            picks = (lambda x, i=i: view(x)[i] for i in range(len(meta)))
            return list(map(child, meta, picks))
        return child(meta) if op in _ALIASES else child(meta, view)

    def _can_gather_as(self, dtype: torch.dtype) -> bool:
        """Whether to cast the shards instead, and so gather fewer bytes."""
        stored = self.call.leaves[self.memory.recipe.keys[0][0]].dtype
        untouched = not self.views and not self.memory.recipe.steps and self.dtype == stored
        floating = dtype.is_floating_point and self.dtype.is_floating_point
        return untouched and floating and dtype.itemsize < self.dtype.itemsize

    @property
    def _name(self) -> str:
        return self.call.name(self.memory.recipe.keys[0])

    def refuse_write(self) -> NoReturn:
        raise FshardError(
            f"The function wrote in place to {self._name}, or to a view of it. In a lazy call "
            "that is gathered anew for each use, so the write would be lost. Clone it first, or "
            "change the shards with fshard.tree.map outside fsdp."
        )

    def _become(self, value: Tensor) -> None:
        """From now on it stands for `value`, whose shape and strides may be others."""
        self.memory = dataclasses.replace(self.memory, value=value)
        self.views, self.held = (), value
        Tensor.data.__set__(self, LazyWeight(self.call, Meta.of(value), self.memory))  # type: ignore[attr-defined]

    # What follows reaches a tensor's memory without running an operator.

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:  # As `module.to` sets it, if it changes nothing.
            return
        if not self.memory.writable:
            self.refuse_write()
        self._become(value._hold().detach() if type(value) is LazyWeight else value.detach())

    def data_ptr(self) -> int:
        """For a kernel that is launched by hand. The memory then stays as long as this tensor."""
        return self._hold().data_ptr()

    def tolist(self) -> Any:
        return self.gathered().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        form = f"{tuple(self.shape)}, {dtype_name(self.dtype)}"
        return f"LazyWeight({self._name}, {form})"


def gathered(x: Tensor) -> Tensor:
    """`x`, or its values if it is a lazy weight."""
    return x.gathered() if type(x) is LazyWeight else x


@contextlib.contextmanager
def read_only(weights: Iterable[Tensor]) -> Iterator[None]:
    """Has the computed ones among `weights` refuse writes, as the gathered ones always do."""
    memories = [x.memory for x in weights if type(x) is LazyWeight and x.memory.writable]
    try:
        for memory in memories:
            memory.writable = False
        yield
    finally:
        for memory in memories:
            memory.writable = True


def _hurry(node: Any) -> None:
    """Has autograd differentiate a recipe as soon as it can.

    It runs older nodes last. Those of a cast made at the start of the call would then hold every
    full gradient until the end of backward. Our own nodes, such as collectives, keep their order.
    """
    nodes = [node]
    for found in itertools.islice(nodes, 4 * recomputable.MOST_STEPS):  # It grows meanwhile.
        if found is not None and not torch_compat.node_module(found).startswith("fshard."):
            torch_compat.run_when_ready(found)
            nodes += [earlier for earlier, _ in found.next_functions if earlier not in nodes]


def _viewed(x: Tensor, views: Iterable[View]) -> Tensor:
    for view in views:
        x = view(x)
    return x


def _has_recipe(x: Tensor) -> bool:
    return type(x) is LazyWeight and x.memory.value is None


def _deferred(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LazyWeight | None:
    """The result of `op` as a lazy tensor, if the rule allows."""
    is_cast = _is_cast(op, args, kwargs)
    if is_cast:
        x, kwargs = args[0], {"dtype": kwargs["dtype"]}
        if _has_recipe(x) and x._can_gather_as(kwargs["dtype"]):
            key = x.memory.recipe.keys[0][0], dtype_name(kwargs["dtype"])
            meta, recipe = _after(op, args, kwargs), Recipe.gathering(x.call, key)
            return LazyWeight.of(x.call, meta, recipe, writable=True)
    elif op is aten._to_copy.default or _is_plain_clone(op, kwargs) or _is_for_gradients():
        return None
    if (found := _recomputable(op, args, kwargs)) is None:
        return None
    weights, meta = found
    if math.prod(meta.shape) < _FEW and not is_cast:
        return None
    run = _later(op, args, kwargs)

    def make() -> Tensor:
        value = run()
        if Meta.of(value) == meta:
            return value
        return value.new_empty_strided(meta.shape, meta.stride).copy_(value)  # As was promised.

    return LazyWeight.of(weights[0].call, meta, _combined(make, weights), writable=True)


def _recomputable(op: Any, args: Any, kwargs: Any) -> tuple[list[LazyWeight], Meta] | None:
    """The lazy operands of `op` and the form of its result, if it may run again for each use.

    Nothing tells a constant from an activation here, so any operand is accepted that is small.
    """
    operands = dispatch.tensors_in([*args, *kwargs.values()])
    weights: list[Any] = list(filter(_has_recipe, operands))
    others = [x for x in operands if not _has_recipe(x)]
    if not weights or 8 * sum(x.numel() for x in others) > max(x.numel() for x in weights):
        return None
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in others)
    if not is_plain or any(x.call is not weights[0].call for x in weights):
        return None
    recipe = _combined(op, weights)
    if recipe.steps > recomputable.MOST_STEPS or len(recipe.keys) > recomputable.MOST_WEIGHTS:
        return None

    def result_bytes() -> int:
        meta = _after(op, args, kwargs)
        return math.prod(meta.shape) * meta.dtype.itemsize if isinstance(meta, Meta) else 0

    try:
        cheap = recomputable.is_cheap(op, operands, list(map(_has_recipe, operands)), result_bytes)
        meta = _after(op, args, kwargs) if cheap else None
    except (RuntimeError, TypeError):  # It needs values, or its operands do not fit. Let it say.
        return None
    return (weights, meta) if isinstance(meta, Meta) else None


def _combined(make: Callable[[], Tensor], weights: Sequence[LazyWeight]) -> Recipe:
    recipes = [x.memory.recipe for x in weights]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe.keys)
    return Recipe(make, tuple(keys), 1 + sum(recipe.steps for recipe in recipes))


def _later(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Tensor]:
    """A function that runs `op` on the operands as they are now, after any that it is given."""

    def snapshot(x: Tensor) -> Recipe:
        if type(x) is not LazyWeight:
            copy = x.clone()
            return Recipe(lambda: copy, ())
        recipe, views = x.memory.recipe, x.views
        return Recipe(lambda: _viewed(recipe.make(), views), recipe.keys)

    operands = _replaced(args, Tensor, snapshot)
    keywords = {name: _replaced(x, Tensor, snapshot) for name, x in kwargs.items()}

    def run(*first: Tensor) -> Any:
        with torch_compat.no_autocast():
            return _run(op, (*first, *operands), keywords, Recipe, lambda x: x.make())

    return run


def _write(op: Any, args: Any, kwargs: Any, written: Sequence[LazyWeight]) -> Any:
    for x in written:
        if not x.memory.writable:
            if not _changes_nothing(op, args, kwargs):
                x.refuse_write()
            return x
    x = written[0]
    in_place = len(written) == 1 and x is args[0] and torch.Tag.pointwise in op.tags
    if in_place and _has_recipe(x) and (found := _recomputable(op, args, kwargs)):
        weights, _ = found
        before, views, run = x.memory.recipe, x.views, _later(op, args[1:], kwargs)

        def make() -> Tensor:
            value = before.fresh()
            run(_viewed(value, views))
            return value

        x.memory.recipe = _combined(make, weights)
        return x
    values = [x._hold() for x in written]
    result = _run(op, args, kwargs, LazyWeight, LazyWeight.gathered)
    for x, value in zip(written, values, strict=True):
        if torch.Tag.inplace_view in op.tags or value.shape != x.shape:
            x._become(value)
    return result


def _changes_nothing(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a write keeps every value, as a clamp often does. Plain `fsdp` allows that too."""
    if torch.Tag.pointwise not in op.tags or "out" in kwargs or type(args[0]) is not LazyWeight:
        return False
    x, *others = _replaced(args, LazyWeight, LazyWeight.gathered)
    return bool(op(x.clone(), *others, **kwargs).equal(x))


@functools.cache
def _is_composite_view(op: Any) -> bool:
    return bool(op.is_view and dispatch.is_composite(op))


def _is_cast(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if op is not aten._to_copy.default:
        return False
    x, dtype = args[0], kwargs.get("dtype")
    same_form = kwargs.get("memory_format") in (None, torch.preserve_format)
    return dtype not in (None, x.dtype) and kwargs.get("device") in (None, x.device) and same_form


def _is_plain_clone(op: Any, kwargs: Mapping[str, Any]) -> bool:
    """`clone()` is how to ask for real values. `contiguous` and `reshape` name a format."""
    return op is aten.clone.default and kwargs.get("memory_format") in (None, torch.preserve_format)


def _is_for_gradients() -> bool:
    """Whether autograd is computing gradients, which must be real, and not repeating forward."""
    return torch_compat.in_backward() and not torch.is_grad_enabled()
