"""The pytree node that stands for a tensor spread over a mesh."""

import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from fshard.core.layout import Layout
from fshard.sharding.autograd import apply
from fshard.sharding.primitives import Local
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, dtype_name, leaf

_DONATED = "_fshard_donated"


class Sharded:
    """A tensor spread over a mesh, of which this rank holds one part. Made by `shard`.

    `shape`, `ndim` and `dtype` describe the whole. `local` is this rank's part.

    As a pytree node its one child is the stored part, whose cotangent is by definition a part of
    the gradient of the mean over ranks. `local` converts to the convention of plain tensors.
    """

    __slots__ = ("_stored", "layout", "tap")
    _stored: Tensor
    layout: Layout
    tap: Tensor | None
    """If set, takes the unreduced gradient of the gathered tensor, in place of the stored part."""

    def __init__(self, stored: Tensor, layout: Layout, tap: Tensor | None = None) -> None:
        _set_stored(self, stored)
        _set_layout(self, layout)
        _set_tap(self, tap)

    @property
    def stored(self) -> Tensor:
        refuse_donated(self._stored, self.layout.path)
        return self._stored

    @property
    def local(self) -> Tensor:
        """This rank's part, in `torch.chunk` sizes and possibly empty. Differentiable."""
        return apply(Local, [self.layout], [self.stored])[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layout.whole_shape(self._stored.shape))

    @property
    def ndim(self) -> int:
        return self._stored.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._stored.dtype

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Sharded is immutable. Make a new one with fshard.from_local.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharded, (self.stored, self.layout)

    def __repr__(self) -> str:
        if not isinstance(self._stored, Tensor):
            return f"Sharded({self._stored!r})"
        dims = {axis: dim + self.ndim for axis, dim in self.layout.splits}
        rest = f", on {self.layout.rest}" if self.layout.rest else ""
        return f"Sharded({tuple(self.shape)}, {dtype_name(self.dtype)}, {dims}{rest})"

    @classmethod
    def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:
        raise FshardError(
            f"{getattr(func, '__name__', func)} was given a Sharded, which is not a tensor. Wrap "
            "the function in fshard.fsdp, or use fshard.tree.map for elementwise work."
        )


# Quicker than `object.__setattr__`, and a jit call makes a Sharded for every result.
_set_stored, _set_layout, _set_tap = (vars(Sharded)[name].__set__ for name in Sharded.__slots__)


def is_array(x: object) -> bool:
    return isinstance(x, Tensor | Sharded)


def stored(x: Tensor | Sharded) -> Tensor:
    """The tensor that this rank holds for a leaf."""
    return x.stored if isinstance(x, Sharded) else x


def holding(like: Tensor | Sharded, x: Tensor) -> Tensor | Sharded:
    """The inverse of `stored`: a leaf laid out as `like`, for which this rank holds `x`."""
    return Sharded(x, like.layout) if isinstance(like, Sharded) else x


def refuse_unlike(path: str, a: Any, b: Any, *, broadcast: bool = False) -> None:
    """Raises unless two leaves have one shape and are cut the same way."""
    if isinstance(a, Sharded) and isinstance(b, Sharded):
        if a.layout.mesh is not b.layout.mesh:
            raise FshardError(
                f"The trees hold {leaf(path)} on different meshes. Shard both with the same one."
            )
        alike = a.layout.cuts_like(b.layout) and (broadcast or a.shape == b.shape)
    else:
        alike = isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape
    if not alike:
        one, other = (
            f"a plain tensor of shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)
            for x in (a, b)
        )
        raise FshardError(
            f"One tree has {one} for {leaf(path)}, and another has {other}. "
            "Give them the same shape, and shard them with the same rule."
        )


def mark_donated(xs: Iterable[Tensor]) -> None:
    for x in xs:
        setattr(x, _DONATED, True)


def any_donated(xs: Iterable[Tensor]) -> bool:
    return any(map(hasattr, xs, itertools.repeat(_DONATED)))


def refuse_donated(x: Tensor, path: str) -> None:
    if hasattr(x, _DONATED):
        raise FshardError(
            f"The memory of {leaf(path)} was donated to a jit call, which has overwritten it. "
            "Use the value that the call returned, or leave this argument out of `donate`."
        )


def _for_torch(children: Iterable[Any], layout: Layout) -> Sharded:
    if torch_compat.building_jacobian_basis():
        raise FshardError(
            f"A Jacobian's basis would cover only this rank's part of {leaf(layout.path)}, so "
            "jacfwd over a Sharded, jacrev of one and hessian cannot be right. Use jvp or vjp, "
            "or take the Jacobian with respect to fshard.gather(params)."
        )
    return Sharded(*children, layout)  # type: ignore[call-arg]


torch_compat.register_pytree_node(
    Sharded,
    lambda x: ([x.stored], x.layout),
    _for_torch,
    serialized_type_name="fshard.Sharded",
    flatten_with_keys_fn=lambda x: ([(torch_compat.GetAttrKey("local"), x.stored)], x.layout),
)
optree.register_pytree_node(
    Sharded,  # type: ignore[arg-type]
    lambda x: ([x.stored], x.layout, ["local"]),  # type: ignore[attr-defined]
    lambda layout, children: Sharded(*children, layout),  # type: ignore
    path_entry_type=optree.GetAttrEntry,
    namespace=optree.registry.__dict__["__GLOBAL_NAMESPACE"],
)
