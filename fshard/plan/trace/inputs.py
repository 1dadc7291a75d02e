"""The arguments of a `jit` call, and the key under which their plan is kept."""

import enum
import functools
import operator
import types
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.core.mesh import Mesh, World
from fshard.plan.trace.guards import places
from fshard.sharding import pytree
from fshard.sharding.donation import any_donated, check_not_donated
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, is_array
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf

Dynamic = Callable[[str, Tensor], Iterable[int] | int | None]

_FORM = operator.attrgetter("shape", "dtype", "device")
_BY_IDENTITY = (
    *(types.FunctionType, types.BuiltinFunctionType, functools.partial, type, enum.Enum),
    *(Mesh, torch.dtype, torch.layout, torch.memory_format, types.EllipsisType),
)


@functools.cache
def _choose_attention_once() -> None:
    """torch reorders its kernels to suit the GPU when it first chooses one, changing every key."""
    q = torch.empty(1, 1, 1, 8, device="cuda")
    with sdpa_kernel(SDPBackend.MATH):
        torch.ops.aten._fused_sdp_choice(q, q, q)


def _attention_kernels() -> tuple[object, ...]:
    """What `sdpa_kernel` sets."""
    cuda = torch.backends.cuda
    if cuda.is_built() and torch.cuda.is_initialized():
        _choose_attention_once()
    enabled = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    return *enabled, cuda.cudnn_sdp_enabled(), *torch_compat.sdp_priority_order()


class _Opened:
    """Holds a `BlockMask` as a tree, which it is for `jit` alone. It unflattens to the mask."""

    def __init__(self, mask: Any) -> None:
        self.mask = mask


torch_compat.register_pytree_node(
    _Opened, lambda x: torch_compat.open_block_mask(x.mask), torch_compat.close_block_mask
)


def _is_block_mask(x: object) -> bool:
    return type(x).__name__ == "BlockMask" and type(x).__module__.startswith("torch.")


def containers(tree: Tree) -> list[Any]:
    """The lists and dicts of a tree, and those behind its dataclasses, in order."""
    found: list[Any] = []

    def visit(x: Any) -> None:
        if isinstance(x, list | dict | deque):
            found.append(x)
        elif isinstance(x, UserDict):
            found.append(x.data)
        elif places.is_record(x) and hasattr(x, "__dict__"):
            found.append(vars(x))

    pytree.flatten(tree, visit)
    return found


class Arguments:
    """A call's arguments, flattened. `tensors` has the stored tensor of each leaf at `places`.

    An `instance` takes the place of the first argument, and is state that guards watch.
    """

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], instance: object = None
    ) -> None:
        self.tree, self.instance = (args, kwargs), instance
        # optree sorts the keys of a dict, but a function can see their order.
        self._orders: list[object] = []
        self.leaves, self.structure = pytree.flatten((args, kwargs), self._note_order)
        self.places = [i for i, x in enumerate(self.leaves) if type(x) is Sharded or is_array(x)]
        if len(self.places) < len(self.leaves) and any(map(_is_block_mask, self.leaves)):
            opened = pytree.replace((args, kwargs), _is_block_mask, lambda xs: map(_Opened, xs))
            self.leaves, self.structure = pytree.flatten(opened)
            self.places = [i for i, x in enumerate(self.leaves) if is_array(x)]
        self._arrays = [self.leaves[i] for i in self.places]
        self.tensors = [x._local_tensor if type(x) is Sharded else x for x in self._arrays]
        self.layouts = [x.layout for x in self._arrays if type(x) is Sharded]
        self.dynamic: dict[int, tuple[int, ...]] = {}
        """The symbolic dims of some of `tensors`."""

    def _note_order(self, node: object) -> None:
        if isinstance(node, dict):
            self._orders.append(tuple(node))

    @functools.cached_property
    def paths(self) -> list[str]:
        """Each leaf's path, which begins with its argument's position or keyword."""
        return [path.partition(".")[2] for path in pytree.paths(self.structure)]

    @functools.cached_property
    def positions(self) -> list[object]:
        """The position or keyword of the argument that each of `tensors` is in."""
        paths = self.structure.paths()
        return [paths[i][1] for i in self.places]

    def name(self, index: int) -> str:
        """How a message refers to one of `tensors`."""
        return f"{leaf(self.paths[self.places[index]])} of the arguments"

    def worlds(self) -> dict[World, None]:
        meshes = [at.mesh for at in self.layouts] + [x for x in self.leaves if type(x) is Mesh]
        return {mesh.world: None for mesh in dict.fromkeys(meshes)}

    def sizes(self) -> list[int]:
        return [self.tensors[i].shape[dim] for i, dims in self.dynamic.items() for dim in dims]

    def mark_dynamic(self, dynamic: Dynamic) -> None:
        """Sizes of 0 and 1 stay fixed, since broadcasting treats them apart."""
        for i, (place, x) in enumerate(zip(self.places, self.tensors, strict=True)):
            if self.leaves[place] is not x:
                continue
            answer = dynamic(self.paths[place], x)
            dims = [answer] if isinstance(answer, int) else list(answer or ())
            if not all(type(dim) is int and -x.ndim <= dim < x.ndim for dim in dims):
                raise FshardError(
                    f"`dynamic` gives {answer!r} for {self.name(i)}, of shape {tuple(x.shape)}. "
                    "Return dims that it has, or () to keep its size fixed."
                )
            if chosen := sorted({dim % x.ndim for dim in dims if x.shape[dim] > 1}):
                self.dynamic[i], self.tensors[i] = tuple(chosen), x.contiguous()

    def describe(self) -> list[object]:
        """For each leaf, all that a recording may depend on."""
        if any_donated(self.tensors):
            for place, x in zip(self.places, self.tensors, strict=True):
                check_not_donated(x, self.paths[place])
        kinds = [x.layout.key if type(x) is Sharded else type(x) for x in self._arrays]
        forms, strides = map(_FORM, self.tensors), map(Tensor.stride, self.tensors)
        found: list[object] = list(zip(forms, strides, kinds, strict=True))
        for i, dims in self.dynamic.items():
            shape, *rest = _FORM(self.tensors[i])
            sizes = tuple(None if d in dims else n for d, n in enumerate(shape))
            found[i] = (sizes, *rest), None, kinds[i]
        if len(found) == len(self.leaves):
            return found
        arrays = dict(zip(self.places, found, strict=True))
        return [arrays.get(i) or self._python(i) for i in range(len(self.leaves))]

    def cure(self, place: int, seen: Collection[Any], dynamic: Dynamic | None) -> str:
        """How to stop recording for the leaf at `place`, of which `describe` has given `seen`."""
        x, path = self.leaves[place], self.paths[place]
        if not is_array(x) or any(isinstance(form[0], type) for form in seen):
            return "Pass a number that varies as a tensor."
        shapes = [shape for (shape, *_), *_ in seen if len(shape) == x.ndim]
        dims = [
            d for d, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes} - {0, 1}) > 1
        ]
        if not dims or isinstance(x, Sharded):
            return "Each dtype, layout and number of dims needs a plan, as do sizes of 0 and 1."
        if dynamic is None:
            return f'Pass dynamic=lambda path, x: {dims} if path == "{path}" else [].'
        return (
            f'Its size varies in dims {dims}, but dynamic("{path}", x) returns '
            f"{dynamic(path, x)!r}. A path begins with its argument's position or keyword."
        )

    def context(self) -> tuple[object, ...]:
        """All else that a recording may depend on."""
        autocast = tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
        )
        defaults = torch.get_default_dtype(), torch.get_default_device()
        modes = torch.is_grad_enabled(), autocast, defaults, _attention_kernels()
        return (
            self.structure,
            tuple(self._orders),
            modes,
            torch.are_deterministic_algorithms_enabled(),
        )

    def _python(self, place: int) -> object:
        x = self.leaves[place]
        if isinstance(x, np.ndarray | np.generic) and x.dtype != object:
            return type(x), x.dtype, x.shape, x.tobytes()
        if isinstance(x, float | complex | slice):
            return type(x), repr(x)  # Tells 0.0 from -0.0, and finds nan equal to nan.
        hasher: object = type(x).__hash__
        by_value = hasher not in (None, object.__hash__) and not callable(x)
        if by_value or isinstance(x, _BY_IDENTITY):
            return type(x), x
        raise FshardError(
            f"jit cannot tell when {leaf(self.paths[place])} of the arguments, a "
            f"{type(x).__name__}, has changed. Pass a tree of tensors and immutable values (a "
            "dataclass is a tree), or close over it."
        )
