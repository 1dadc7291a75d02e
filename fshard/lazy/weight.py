"""The tensor that a lazy function is given for a weight. It has no memory.

Its views and casts have none either, and any other operator gathers it. Autograd saves this tensor,
not the gathered one, so backward gathers again by itself.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fshard.lazy.call import LazyCall
from fshard.lazy.order import Key
from fshard.utils import dispatch, torch_compat
from fshard.utils.errors import FshardError, dtype_name

aten = torch.ops.aten
Step = Callable[[Tensor], Tensor]

_ALIASES = (aten.detach.default, aten.alias.default)
_FLAG_VIEWS = (aten._conj.default, aten._neg_view.default)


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


def _after(op: Any, x: Meta, *args: Any, **kwargs: Any) -> Meta | list[Meta]:
    """What a view or a cast makes of `x`."""
    endless = torch.empty(2**56, dtype=x.dtype, device="meta")
    result = op(endless.as_strided(*x[:3]), *args, **kwargs)
    return Meta.of(result) if isinstance(result, Tensor) else list(map(Meta.of, result))


_after_cached = functools.lru_cache(maxsize=4096)(_after)
"""For casts and transposes, which every weight meets on every call."""


class LazyWeight(Tensor):
    """Stands for the weight `key`, gathered and then put through the views and casts `steps`."""

    __torch_function__ = torch_compat.no_torch_function

    call: LazyCall
    key: Key
    steps: tuple[Step, ...]
    meta: Meta
    parent: "LazyWeight | None"
    """What it was made from, until its first use."""

    def __new__(
        cls, call: LazyCall, key: Key, meta: Meta, steps: tuple[Step, ...] = ()
    ) -> "LazyWeight":
        made: LazyWeight = torch_compat.wrapper_subclass(
            cls,
            *meta[:3],
            dtype=meta.dtype,
            device=call.mesh.device,
        )
        made.call, made.key, made.meta, made.steps, made.parent = call, key, meta, steps, None
        return made

    def gathered(self) -> Tensor:
        # Autograd runs older nodes last. Those of a cast made at the start of the call would then
        # hold every full gradient until the end of backward.
        x = self
        while (parent := x.parent) is not None:
            if x.grad_fn is not None:
                torch_compat.run_when_ready(x.grad_fn)
            x.parent, x = None, parent
        value = self.call.full(self.key)
        for step in self.steps:
            value = step(value)
        return value

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for x in dispatch.written(op, args, kwargs):
            if type(x) is cls:
                if not _changes_nothing(op, args, kwargs):
                    x.refuse_write()
                return x
        if _is_composite_view(op):  # Inference mode leaves these whole, and they may copy.
            return op.decompose(*args, **kwargs)
        if args and type(args[0]) is cls and _is_deferred(op, args, kwargs):
            return args[0]._derived(op, args[1:], kwargs)
        return op(*map(gathered, args), **{name: gathered(x) for name, x in kwargs.items()})

    def _derived(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch.is_inference_mode_enabled() and not self.is_inference():
            with torch.inference_mode(False):  # A view shares its base's version counter.
                return self._derived(op, args, kwargs)
        if op is aten._to_copy.default:
            kwargs = {"dtype": kwargs["dtype"]}

        def step(x: Tensor) -> Any:
            return op(x, *args, **kwargs)

        meta = (_after if args else _after_cached)(op, self.meta, *args, **kwargs)
        if isinstance(meta, list):
            picks = (lambda x, i=i: step(x)[i] for i in range(len(meta)))
            return [self._child(self.key, *pair) for pair in zip(meta, picks, strict=True)]
        if op is aten._to_copy.default and self._can_gather_as(meta.dtype):
            return self._child((self.key[0], dtype_name(meta.dtype)), meta)
        return self._child(self.key, meta, *([] if op in _ALIASES else [step]))

    def _child(self, key: Key, meta: Meta, *steps: Step) -> "LazyWeight":
        child = LazyWeight(self.call, key, meta, (*self.steps, *steps))
        child.parent = self
        return child

    def _can_gather_as(self, dtype: torch.dtype) -> bool:
        """Whether to cast the shards instead, and so gather fewer bytes."""
        untouched = not self.steps and self.dtype == self.call.leaves[self.key[0]].dtype
        floating = dtype.is_floating_point and self.dtype.is_floating_point
        return untouched and floating and dtype.itemsize < self.dtype.itemsize

    def refuse_write(self) -> NoReturn:
        raise FshardError(
            f"The function wrote in place to {self.call.name(self.key)}, or to a view or cast of "
            "it. In a lazy call that is gathered anew for each use, so the write would be lost. "
            "Clone it first, or change the shards with fshard.tree.map outside fsdp."
        )

    # What follows reaches a tensor's memory without running an operator.

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # As `module.to` sets it, if it changes nothing.
            self.refuse_write()

    def data_ptr(self) -> int:
        """For a kernel that is launched by hand. The memory then stays as long as this tensor."""
        if "held" not in vars(self):
            self.held = self.gathered()
        return self.held.data_ptr()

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
        return f"LazyWeight({self.call.name(self.key)}, {form})"


def gathered(x: Any) -> Any:
    """An operator's argument, with values in place of lazy weights."""
    if type(x) is LazyWeight:
        return x.gathered()
    return [gathered(member) for member in x] if type(x) in (list, tuple) else x


def _changes_nothing(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a write keeps every value, as a clamp often does. Plain `fsdp` allows that too."""
    if torch.Tag.pointwise not in op.tags or "out" in kwargs or type(args[0]) is not LazyWeight:
        return False
    x, *others = map(gathered, args)
    return bool(op(x.clone(), *others, **kwargs).equal(x))


@functools.cache
def _is_composite_view(op: Any) -> bool:
    return bool(op.is_view and dispatch.is_composite(op))


def _is_deferred(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `op` is a view or a mere cast, whose result can be a lazy weight too."""
    if op is not aten._to_copy.default:
        return bool(op.is_view and op not in _FLAG_VIEWS) or op is aten._unsafe_view.default
    x, dtype = args[0], kwargs.get("dtype")
    same_form = kwargs.get("memory_format") in (None, torch.preserve_format)
    return dtype not in (None, x.dtype) and kwargs.get("device") in (None, x.device) and same_form
