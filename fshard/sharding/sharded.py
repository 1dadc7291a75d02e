"""The pytree node that stands for a tensor spread over a mesh."""

from collections.abc import Iterable
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from fshard.core.layout import AxisNames, Layout
from fshard.sharding.autograd import apply, is_inexact
from fshard.sharding.donation import check_not_donated
from fshard.sharding.primitives import Local
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, dtype_name, leaf


class Sharded:
    """A tensor spread over a mesh, of which this rank holds one shard. Made by `shard`.

    `shape`, `ndim`, `dtype` and `numel()` describe the full tensor. `local` is this rank's shard,
    and `offsets()` says where in the full tensor it begins.

    As a pytree node its one child is the local shard, whose cotangent is by definition a shard of
    the gradient of the mean over ranks. `local` converts to the convention of plain tensors.
    """

    __slots__ = ("_local_tensor", "_made_at", "layout")
    _local_tensor: Tensor
    _made_at: int
    """The world's clock when this value was computed, which `save` compares between ranks."""
    layout: Layout

    def __init__(self, local_tensor: Tensor, layout: Layout) -> None:
        _set_local_tensor(self, local_tensor)
        _set_made_at(self, layout.mesh.world.clock)
        _set_layout(self, layout)

    @property
    def local_tensor(self) -> Tensor:
        check_not_donated(self._local_tensor, self.layout.path)
        return self._local_tensor

    @property
    def local(self) -> Tensor:
        """This rank's shard, in `torch.chunk` sizes and possibly empty. Differentiable."""
        return apply(Local, [self.layout], [self.local_tensor])[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layout.global_shape(self._local_tensor.shape))

    @property
    def ndim(self) -> int:
        return self._local_tensor.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._local_tensor.dtype

    def numel(self) -> int:
        """The number of elements in the full tensor."""
        return self.shape.numel()

    def offsets(self, *, local: AxisNames | None = None) -> tuple[int, ...]:
        """Where this rank's shard begins in each dim of the full tensor.

        With `local`, where the block begins that `fsdp(f, local=local)` gives to `f`.
        """
        return self.layout.offsets(self.ndim, local)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Sharded is immutable. Make a new one with fshard.from_local.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharded, (self.local_tensor, self.layout)

    def __repr__(self) -> str:
        if not isinstance(self._local_tensor, Tensor):
            return f"Sharded({self._local_tensor!r})"
        dims = {axis: dim + self.ndim for axis, dim in self.layout.placements}
        offload = f", on {self.layout.offload}" if self.layout.offload else ""
        return f"Sharded({tuple(self.shape)}, {dtype_name(self.dtype)}, {dims}{offload})"

    @classmethod
    def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:
        raise FshardError(
            f"{getattr(func, '__name__', func)} was given a Sharded, which is not a tensor. Wrap "
            "the function in fshard.fsdp, or use fshard.tree.map for elementwise work."
        )


# Quicker than `object.__setattr__`, and a jit call makes a Sharded for every result.
_set_local_tensor, _set_made_at, _set_layout = (vars(Sharded)[x].__set__ for x in Sharded.__slots__)


def made_at(x: Sharded) -> int:
    return x._made_at


def dated_like(new: Sharded, *sources: Any) -> Sharded:
    """`new`, with the clock of the newest of its `sources`: a copy of an old step is no newer."""
    _set_made_at(new, max(x._made_at for x in sources if isinstance(x, Sharded)))
    return new


def is_array(x: object) -> bool:
    return isinstance(x, Tensor | Sharded)


def local_tensor(x: Tensor | Sharded) -> Tensor:
    """The tensor that this rank holds for a leaf."""
    return x.local_tensor if isinstance(x, Sharded) else x


def is_differentiable(x: Any) -> bool:
    return is_array(x) and is_inexact(local_tensor(x))


def with_local(like: Tensor | Sharded, x: Tensor) -> Tensor | Sharded:
    """The inverse of `local_tensor`: a leaf laid out as `like`, for which this rank holds `x`."""
    return Sharded(x, like.layout) if isinstance(like, Sharded) else x


def check_alike(path: str, a: Any, b: Any, *, broadcast: bool = False) -> None:
    """Raises unless two leaves have one shape and are sharded the same way."""
    if isinstance(a, Sharded) and isinstance(b, Sharded):
        if a.layout.mesh is not b.layout.mesh:
            raise FshardError(
                f"The trees hold {leaf(path)} on different meshes. Shard both with the same one."
            )
        alike = a.layout.sharded_like(b.layout) and (broadcast or a.shape == b.shape)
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


def _for_torch(children: Iterable[Any], layout: Layout) -> Sharded:
    if torch_compat.building_jacobian_basis():
        raise FshardError(
            f"A Jacobian's basis would cover only this rank's shard of {leaf(layout.path)}, so "
            "jacfwd over a Sharded, jacrev of one and hessian cannot be right. Use jvp or vjp, "
            "or take the Jacobian with respect to fshard.gather(params)."
        )
    return Sharded(*children, layout)  # type: ignore[call-arg]


torch_compat.register_pytree_node(
    Sharded,
    lambda x: ([x.local_tensor], x.layout),
    _for_torch,
    serialized_type_name="fshard.Sharded",
    flatten_with_keys_fn=lambda x: ([(torch_compat.GetAttrKey("local"), x.local_tensor)], x.layout),
)
# optree has no public way into its global namespace. fshard's own trees do not need this.
if (_everywhere := vars(optree.registry).get("__GLOBAL_NAMESPACE")) is not None:
    optree.register_pytree_node(
        Sharded,  # type: ignore[arg-type]
        lambda x: ([x.local_tensor], x.layout, ["local"]),  # type: ignore[attr-defined]
        lambda layout, children: Sharded(*children, layout),  # type: ignore
        path_entry_type=optree.GetAttrEntry,
        namespace=_everywhere,
    )
