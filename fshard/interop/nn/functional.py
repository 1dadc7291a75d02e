"""`from_module`: an `nn.Module` as a pure function and its trees."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.context import recorder
from fshard.interop.nn import state
from fshard.interop.nn.original import Original
from fshard.interop.nn.recompute import RecomputedForward, block_names
from fshard.interop.nn.run import Buffers, Tensors, run
from fshard.interop.nn.template import ModuleTemplate
from fshard.lazy.weight import LazyWeight, read_only
from fshard.sharding.autograd import is_transformed, unlinked
from fshard.sharding.blocks import LocalAxes
from fshard.sharding.sharded import Sharded
from fshard.sharding.writes import refusing_writes
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, listing

Method = str | Callable[..., Any]


@dataclass(frozen=True, eq=False, repr=False)
class Apply:
    """A module as a pure function of its weights, its buffers and its own arguments.

    `local` is what to pass to `fsdp`: the axes along which the module takes blocks of its weights.
    """

    _template: ModuleTemplate
    _original: Original
    _shapes: Mapping[str, torch.Size]
    _buffers: Mapping[str, None]
    _blocks: tuple[str, ...]
    _transposes: Mapping[str, str]
    _method: Method = "__call__"
    local: LocalAxes = ()
    _training: bool | None = None
    """The mode, if `train` or `eval` has said which."""

    def __call__(
        self, weights: Tensors, buffers: Buffers, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Buffers]:
        _check("weights", weights, self._shapes, "Pass params | frozen as the first argument.")
        _check("buffers", buffers, self._buffers, "Pass buffers | changed as the second argument.")
        # Batch norm refuses statistics that require a gradient.
        buffers = {name: unlinked(state.unboxed(x)) for name, x in buffers.items()}
        self._check_shapes(weights)
        _check_no_meta({**weights, **buffers})
        self._original.check_no_hooks(weights)

        def prepare(module: nn.Module) -> None:
            if self._training is not None:
                module.train(self._training)
            for block in map(module.get_submodule, self._blocks):
                vars(block)["forward"] = RecomputedForward(block)

        def call(module: nn.Module) -> Any:
            if isinstance(self._method, str):
                return operator.attrgetter(self._method)(module)(*args, **kwargs)
            return self._method(module, *args, **kwargs)

        # A lazy weight refuses writes by itself.
        names = [name for name, x in weights.items() if type(x) is not LazyWeight]
        unwritten = refusing_writes([weights[name] for name in names], lambda i: _written(names[i]))
        weights = {**weights, **{name: weights[of].t() for name, of in self._transposes.items()}}
        with self._original.blaming_subclasses(), unwritten, read_only(weights.values()):
            output, changed, changes = run(self._template, weights, buffers, call, prepare)
        if isinstance(output, contextlib.AbstractContextManager):
            raise FshardError(
                "This call returned a context manager, which would act on a copy of the module "
                "that no other call sees. Enter it within the call, with "
                "apply.method(lambda module: ...)."
            )
        if isinstance(self._method, str):
            self._original.state.update(change.path for change in changes)
        check = self._original.check if self._training is None else self._original.check_but_modes
        check()
        if (active := recorder.get()) is not None:
            active.before_each_call(check)
        if is_transformed():
            changed = {name: state.boxed(x) for name, x in changed.items()}
        return output, changed

    def method(self, name: Method) -> "Apply":
        """The same function, for something other than the module's `forward`.

        Args:
            name: A method's name, such as "generate" or "encoder.forward". Or a function
                `fn(module, *args, **kwargs)`, which gets the module with the call's weights.
        """
        if not isinstance(name, str) and not callable(name):
            raise FshardError(f"method takes a method's name or a function, not {name!r}.")
        return dataclasses.replace(self, _method=name)

    def train(self, mode: bool = True) -> "Apply":
        """The same function in train mode, as after the module's `train()`."""
        if not isinstance(mode, bool):
            raise FshardError(f"train takes True or False, not {mode!r}.")
        return dataclasses.replace(self, _training=mode)

    def eval(self) -> "Apply":
        """The same function in eval mode, as after the module's `eval()`."""
        return self.train(False)

    def _check_shapes(self, weights: Tensors) -> None:
        for name, shape in self._shapes.items():
            if weights[name].shape != shape:
                remedy = (
                    "Use fsdp(f, local=apply.local), for a block"
                    if self.local
                    else "Pass the full tensor,"
                )
                raise FshardError(
                    f'apply got "{name}" with shape {tuple(weights[name].shape)}. '
                    f"{remedy} of shape {tuple(shape)}."
                )


def from_module(
    module: nn.Module, *, remat: type[nn.Module] | Iterable[type[nn.Module]] = ()
) -> tuple[Apply, Tensors, Tensors, Tensors]:
    """Turns a module into a pure function and its trees.

    The module is left as it is, and `apply` keeps none of its tensors alive. `apply` runs it as it
    is now, and raises if it has been changed since. For the other mode, use `apply.eval()` or
    `apply.train()`.

    Args:
        module: The module.
        remat: The classes of blocks to recompute in backward.

    Returns:
        `apply, params, frozen, buffers`. Each tree is a dict by name, in which a tied weight has
        one name. `apply(params | frozen, buffers, *args, **kwargs)` returns the module's output and
        the state that the call changed. Pass `buffers | changed` to the next call.

    Example:
        >>> apply, weights, frozen, buffers = fshard.from_module(torch.nn.Linear(4, 2))
        >>> output, changed = apply(weights | frozen, buffers, torch.ones(4))
    """
    if not isinstance(module, nn.Module):
        raise FshardError(f"from_module takes an nn.Module, not a {type(module).__name__}.")
    weights, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    if lazy := [name for name, x in (weights | buffers).items() if nn.parameter.is_lazy(x)]:
        raise FshardError(f"{listing(lazy)} have no shape yet. Call the module once first.")
    blocks = block_names(module, (remat,) if isinstance(remat, type) else tuple(remat))
    template, tied = ModuleTemplate(module, weights | buffers), transposes(module)
    weights = {name: x for name, x in weights.items() if name not in tied}
    shapes = {name: x.shape for name, x in weights.items()}
    apply = Apply(template, Original(module), shapes, dict.fromkeys(buffers), blocks, tied)
    params = {name: x.detach() for name, x in weights.items() if x.requires_grad}
    frozen = {name: x.detach() for name, x in weights.items() if not x.requires_grad}
    return apply, params, frozen, {name: x.detach() for name, x in buffers.items()}


def transposes(module: nn.Module) -> dict[str, str]:
    """Each parameter that is a transposed view of an earlier one, with the name of that one.

    peft ties a head's adapters to the embedding's so. As two leaves they would drift apart.
    """
    first: dict[object, str] = {}
    found = {}
    for name, x in module.named_parameters():
        if type(x) is nn.Parameter and x.layout == torch.strided and x.ndim == 2 and x.numel():
            memory = torch_compat.storage_id(x), x.storage_offset(), x.dtype
            if other := first.get((memory, x.shape[::-1], x.stride()[::-1])):
                found[name] = other
            else:
                first[memory, x.shape, x.stride()] = name
    return found


def _written(name: str) -> str:
    return (
        f'The module wrote in place to its weight "{name}", but apply never changes its '
        "arguments. Compute a new tensor instead, or change the weights between steps with "
        "fshard.tree.map."
    )


def _check_no_meta(given: Buffers) -> None:
    """Some kernels take a meta tensor beside real ones, and return uninitialised memory."""
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    empty = [name for name, x in tensors.items() if x.is_meta]
    if 0 < len(empty) < len(tensors):
        raise FshardError(
            f'apply got "{empty[0]}" on the meta device, with no values. Build the module with '
            "fshard.meta_module, which keeps its buffers, and give every weight values."
        )


def _check(what: str, given: Any, expected: Mapping[str, Any], remedy: str) -> None:
    if not isinstance(given, Mapping):
        raise FshardError(f"apply got a {type(given).__name__} for its {what}. {remedy}")
    if missing := [name for name in expected if name not in given]:
        raise FshardError(f"apply's {what} lack {listing(missing)}. {remedy}")
    if what == "weights" and (extra := [name for name in given if name not in expected]):
        raise FshardError(f"The module has no {what} called {listing(extra)}. {remedy}")
    for name, x in given.items():
        if isinstance(x, Sharded):
            raise FshardError(f'apply got "{name}" as a Sharded. Call it inside fshard.fsdp.')
