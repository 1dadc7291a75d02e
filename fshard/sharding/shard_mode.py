"""Running a function of full tensors on shards, for `tree.map`.

The function gets this rank's shards, but must never find that out. So each call of torch is seen:

| A call that | Runs |
|---|---|
| Is elementwise | On the shards. Any full tensor beside them is cut to match. |
| Asks for a size | On the full shape |
| Does anything else | On full tensors, which are gathered for it |

So each tensor in the function is a shard or else the same on all ranks, and draws keep to that. One
for a shard takes a key of the shard's own. Any other is replaced by the first rank's.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.core.context import set_context_var
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.sharding import draws, pytree
from fshard.sharding.autograd import apply
from fshard.sharding.collectives import psum
from fshard.sharding.operands import around_collectives
from fshard.sharding.primitives import CollectiveOp, FromLocal, Gather
from fshard.utils import dispatch, torch_compat
from fshard.utils.elementwise import SIZE_QUERIES, CallKind, Operand, base_name, classify, size_at
from fshard.utils.errors import FshardError, leaf, user_frame
from fshard.utils.torch_compat import bare

_REFUSED = {
    **dict.fromkeys(
        ["data_ptr", "const_data_ptr", "storage", "untyped_storage", "__dlpack__"],
        "reaches for the memory of",
    ),
    **dict.fromkeys(["grad", "backward"], "takes a gradient through"),
}
_FOR_SYMBOLS: dict[type, object] = {torch.SymFloat: 0.5, torch.SymInt: 2, torch.SymBool: True}
"""Under `jit`, a number that was read from a tensor has no value to try a call with."""


def on_shards(
    fn: Callable[..., Any], parts: Sequence[Any], places: Sequence[int], layout: Layout
) -> Any:
    """`fn(*parts)`, with each tensor that it returns as a shard. Those at `places` are shards."""
    mode = _ShardMode(layout.offloaded_to(None))
    # A view is a tensor of our own, which the function cannot also have reached by another way.
    given = [mode.as_shard(x.view_as(x)) if i in places else x for i, x in enumerate(parts)]
    with set_context_var(around_collectives, mode.collective), dispatch.intercept(mode.see), mode:
        result = fn(*given)
    if mode.unchecked is not None:
        mode.refuse(f"runs {mode.unchecked}, from compiled code, on")
    return pytree.replace(result, torch.is_tensor, lambda xs: map(mode.shard_of, xs))


class _ShardMode(TorchFunctionMode):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, self._depth = layout, _transform_depth()
        self._axes = {axis for axis, size in layout.shards.axes if size > 1}
        self._split = {dim for axis, dim in layout.placements if axis in self._axes}
        self._shards: dict[int, Tensor] = {}
        self._viewed: dict[int | None, Tensor] = {}
        """By storage, each gathered tensor of which the function has a view, and its shard."""
        self._written: set[int | None] = set()
        self._inside = self._drew = self._gathered = False
        self.unchecked: Any = None
        """An operator that ran on a shard unchecked. TorchScript would garble an error from it."""

    def as_shard(self, x: Tensor) -> Tensor:
        if self._split:
            self._shards[id(bare(x))] = bare(x)
        return x

    def shard_of(self, x: Tensor) -> Tensor:
        """This rank's shard of a result."""
        if not self._split or self._is_shard(x):
            return x
        tail = self._layout.global_tail or ()
        if x.shape[-len(tail) :] != tail:
            raise FshardError(
                f"The function given to tree.map returned shape {tuple(x.shape)} for "
                f"{leaf(self._layout.path)}, whose own ends in {tail}. Keep the shape, as "
                "elementwise work does, or return a Python number. To reduce, use fshard.tree.norm "
                "or vdot, and for anything else, fshard.fsdp."
            )
        return self._layout.local_view(x).clone()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inside:
            return func(*args, **(kwargs or {}))
        with self._ours():
            return self._call(func, args, kwargs or {})

    def see(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Sees each operator, even of code that `__torch_function__` does not."""
        self._drew |= dispatch.is_random(op)
        written = set(map(_storage, dispatch.written(op, args, kwargs)))
        if written & self._viewed.keys():
            self.refuse("writes to or through a view of", "Clone the view first")
        self._written |= written
        result = op(*args, **kwargs)
        if not self._inside and op.namespace != "prim":  # So a fake tensor is asked its device.
            with self._ours():
                if any(map(self._is_shard, dispatch.tensors_in([args, list(kwargs.values())]))):
                    # Autograd makes these itself, around a Function.
                    if base_name(op) in ("detach", "view") and result.shape == args[0].shape:
                        self.as_shard(result)
                    else:
                        self.unchecked = self.unchecked or op
        return result

    def collective(
        self,
        mesh: Mesh,
        ops: Sequence[CollectiveOp],
        xs: Sequence[Tensor],
        run: Callable[[], list[Tensor]],
    ) -> list[Tensor]:
        """Refuses a collective of the function's own, unless it is right on shards too."""
        if self._inside:
            return run()
        with self._ours():
            shards = list(map(self._is_shard, xs))
            moves = any(op.kind not in ("all_reduce", "ppermute") for op in ops)
            crosses = bool(mesh.names & self._axes)
            wrong = (moves or crosses) if any(shards) else (crosses and self._gathered)
            if wrong:
                remedy = "It stands for the full tensor, whose sum needs no psum"
                self.refuse("runs a collective on", remedy)
            return [self.as_shard(y) if was else y for y, was in zip(run(), shards, strict=True)]

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        """Within, the calls of torch are this mode's own, and not the function's."""
        self._inside, self._drew, self._written = True, False, set()
        try:
            yield
        finally:
            self._inside = False

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = dispatch.tensors_in([args, list(kwargs.values())])
        shards = {id(x): x for x in tensors if self._is_shard(x)}
        if not shards or func is Tensor.__repr__:
            return self._shared(func, args, kwargs)
        if cause := _REFUSED.get(getattr(func, "__name__", "")):
            self.refuse(cause)
        if _transform_depth() > self._depth:
            self.refuse("applies torch.func to", "Put the transform outside tree.map")
        if func in SIZE_QUERIES and args:
            return size_at(self._layout.global_shape(args[0].shape), func, args, kwargs)
        leaves, structure = pytree.flatten((args, kwargs))
        described = list(map(self._described, leaves))
        try:
            kind = classify(func, structure, *described)
        except TypeError:  # An argument has no hash, and so is no tensor or number.
            kind = CallKind.OTHER
        if kind is CallKind.OTHER:
            return self._on_full_tensors(func, leaves, structure, shards)
        args, kwargs = structure.unflatten(map(self._cut, leaves, described))
        if kind is CallKind.ELEMENTWISE:
            result = func(*args, **kwargs)
        else:
            with draws.drawing_from(draws.new_key(self._layout.shards.rank)):
                result = func(*args, **kwargs)
            result = self._as_on_first(self._layout.replicas, result, tensors)
        for x in dispatch.tensors_in(result):
            self.as_shard(x)
        return result

    def _shared(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A call on tensors that are the same on all ranks, whose result is then too."""
        result = func(*args, **kwargs)
        if not self._drew:
            return result
        given = dispatch.tensors_in([args, list(kwargs.values())])
        return self._as_on_first(self._layout.mesh, result, given)

    def _on_full_tensors(
        self,
        func: Any,
        leaves: Sequence[Any],
        structure: pytree.Structure,
        shards: Mapping[int, Tensor],
    ) -> Any:
        self._gathered = True
        fulls = dict(zip(shards, self._gather(list(shards.values())), strict=True))
        self._written = set()
        args, kwargs = structure.unflatten(fulls.get(id(x), x) for x in leaves)
        result = self._shared(func, args, kwargs)
        for key, full in fulls.items():
            shard, storage = shards[key], _storage(full)
            if storage in self._written:
                shard.copy_(self._layout.local_view(full))
            if result is full:
                result = shard
            elif storage in map(_storage, dispatch.tensors_in(result)):
                self._viewed |= {storage: full, _storage(shard): shard}
        return result

    def _gather(self, shards: Sequence[Tensor]) -> list[Tensor]:
        mesh, layouts = self._layout.mesh, [self._layout] * len(shards)
        there = shards if mesh.world.abstract else [x.to(mesh.device) for x in shards]
        fulls = apply(Gather, layouts, apply(FromLocal, layouts, there))
        return [full.to(x.device) for full, x in zip(fulls, shards, strict=True)]

    def _as_on_first(self, mesh: Mesh, result: Any, given: Sequence[Tensor]) -> Any:
        """The first rank's `result`. One of the `given` tensors is overwritten with it."""

        def first(x: Tensor) -> Tensor:
            is_first = torch.full((), mesh.rank == 0, device=x.device)
            y = psum(torch.where(is_first, x, torch.zeros_like(x)), mesh).to(x.device, x.dtype)
            return x.copy_(y) if any(x is old for old in given) else y

        if mesh.size == 1:
            return result
        return pytree.replace(result, torch.is_tensor, lambda xs: map(first, xs))

    def _described(self, x: Any) -> Any:
        """An argument, as `classify` takes it."""
        if not isinstance(x, Tensor):
            return _FOR_SYMBOLS.get(type(x), x)
        if self._is_shard(x):
            return Operand(self._layout.global_shape(x.shape), x.dtype, tuple(self._split), True)
        tail = self._layout.global_tail or ()
        split = (dim for dim in self._split if x.ndim >= -dim and x.shape[dim] == tail[dim] != 1)
        return Operand(tuple(x.shape), x.dtype, tuple(split), False)

    def _cut(self, x: Any, description: Any) -> Any:
        """The part of a full tensor that lines up with this rank's shard."""
        if isinstance(description, Operand) and not description.is_shard:
            for dim, start, length in self._layout.shard_bounds(self._layout.global_tail or ()):
                x = x.narrow(dim, start, length) if dim in description.split else x
        return x

    def _is_shard(self, x: Tensor) -> bool:
        if type(x) is torch.nn.Parameter:  # No mode sees one being made from a shard.
            return _storage(x) in map(_storage, self._shards.values())
        return id(bare(x)) in self._shards

    def refuse(self, cause: str, remedy: str = "Use elementwise functions of torch") -> NoReturn:
        raise FshardError(
            f"{user_frame()}: the function given to tree.map {cause} {leaf(self._layout.path)}, of "
            f"which this rank has only a shard. {remedy}. To work on the shard itself, use "
            "`.local` and fshard.from_local."
        )


def _storage(x: Tensor) -> int | None:
    return torch_compat.storage_id(bare(x)) if x.layout is torch.strided else None


def _transform_depth() -> int:
    return len(torch_compat.interpreter_stack() or ())
