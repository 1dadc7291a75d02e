"""Differentiation and batching rules for every linear map, written once.

A linear map is its own tangent, its cotangent is its adjoint, and since dims count from the end it
needs nothing for a leading batch dim. Each rule calls `_Linear` again, so they nest to any order.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from fshard.core.context import recorder
from fshard.core.layout import Layout
from fshard.sharding import adjoints
from fshard.utils import torch_compat

cotangent_filter: ContextVar[Callable[[Tensor], Tensor] | None]
cotangent_filter = ContextVar("fshard.cotangent_filter", default=None)
"""An identity, whose backward sees each cotangent before an adjoint passes it to other ranks."""


class LinearOp(Protocol):
    """A linear map, applied to each of several tensors under its own layout, or pair of them."""

    @property
    def run(self) -> Callable[[Sequence[Any], Sequence[Tensor]], list[Tensor]]: ...

    @property
    def adjoint(self) -> Callable[[], "LinearOp"]: ...


def apply(op: LinearOp, layouts: Sequence[Any], xs: Sequence[Tensor]) -> list[Tensor]:
    return list(map(_filtered, apply_with_tokens(op, layouts, xs)[0]))


def apply_plain(op: LinearOp, layout: Layout, x: Tensor) -> Tensor:
    """`apply` for a collective on a plain tensor, whose result only some ranks may use."""
    call, tracked = _Application(op, [layout]), torch.is_grad_enabled() and is_tracked(x)

    def run() -> Sequence[Any]:
        return _Linear.apply(call, None, x) if is_traced([x]) else (None, *op.run([layout], [x]))

    (token, y), call.name, anywhere = adjoints.run_named(layout.mesh, run, tracked=tracked)
    constant = anywhere and not tracked and torch.is_grad_enabled() and is_inexact(x)
    anchor = None if is_transformed() else adjoints.differentiated.get()
    if anywhere and anchor is None:
        adjoints.refuse_constants(layout.mesh, constant=constant)
    elif constant:  # Its result joins the graph, as its peers' do.
        call.done = [y]
        token, y = _Linear.apply(call, anchor, x)
    adjoints.note(
        layout.mesh, call.name, token if token is not None and is_tracked(token) else None
    )
    return _filtered(y)


def apply_plain_each(op: LinearOp, layouts: Sequence[Layout], xs: Sequence[Tensor]) -> list[Tensor]:
    """`apply_plain` for several tensors, which share a collective unless any may be differentiated.

    A shared adjoint would send zeros back through a result that no loss uses.
    """
    if len(xs) < 2 or adjoints.is_watching() or is_traced(xs):
        return [apply_plain(op, layout, x) for layout, x in zip(layouts, xs, strict=True)]
    return op.run(layouts, xs)


def _filtered(x: Tensor) -> Tensor:
    mask = cotangent_filter.get()
    return mask(x) if mask is not None and x.is_floating_point() and is_tracked(x) else x


def apply_with_tokens(
    op: LinearOp, layouts: Sequence[Layout], xs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """`op` of `xs`, and empty tensors that, if backward reaches them, make it run the adjoint."""
    if not is_traced(xs):
        return op.run(layouts, xs), []
    # One node serves all the leaves that the same transforms differentiate, so every rank runs one
    # adjoint whichever it used. A recording has a node per leaf, and leaves grouping to the plan.
    recording = recorder.get() is not None
    groups: dict[object, list[int]] = {}
    for i, x in enumerate(xs):
        groups.setdefault(i if recording else (is_inexact(x), _trackers(x)), []).append(i)
    results, tokens = list(xs), []
    for places in groups.values():
        call = _Application(op, [layouts[i] for i in places])
        token, *ys = _Linear.apply(call, None, *(xs[i] for i in places))
        for i, y in zip(places, ys, strict=True):
            results[i] = y
        if is_tracked(token) and not recording:
            tokens.append(token)
    return results, tokens


def link(x: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    """`x`, made to depend on `tokens`."""
    linked: Tensor = _Link.apply(x, *tokens)
    return linked


def dense(x: Tensor) -> Tensor:
    """An embedding's gradient may be sparse."""
    return x if x.layout == torch.strided else x.to_dense()


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode differentiation."""
    return bool(torch_compat.transforms_active()) or torch_compat.forward_mode()


def is_traced(xs: Sequence[Tensor]) -> bool:
    """Whether anything may differentiate or batch what is computed from `xs`."""
    return is_transformed() or (torch.is_grad_enabled() and any(x.requires_grad for x in xs))


def is_tracked(x: Tensor) -> bool:
    """Whether some backward pass may reach `x`."""
    return any(_trackers(x))


def batch_first(xs: Sequence[Tensor], dims: Sequence[int | None], size: int) -> list[Tensor]:
    """Each of `xs` with `vmap`'s dim in front, even those that had none."""
    pairs = zip(xs, dims, strict=True)
    return [x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in pairs]


def _trackers(x: Tensor) -> tuple[bool, ...]:
    return tuple(layer.requires_grad for layer in torch_compat.layers(x))


class _Application:
    """A map with its layouts, as one object that `torch.func` does not look into."""

    def __init__(self, op: LinearOp, layouts: Sequence[Layout], name: str = "") -> None:
        self.op, self.layouts, self.name = op, layouts, name
        self.done: list[Tensor] = []
        """Its results, if it has run already and only lacks its node."""


class _Linear(torch.autograd.Function):
    """Returns a token and the results. An adjoint is anchored on the token of its forward call, so
    a higher-order backward reaches that call even on a rank whose gradient was constant."""

    @staticmethod
    def forward(call: _Application, anchor: Tensor | None, *xs: Tensor) -> tuple[Tensor, ...]:
        ys, call.done = call.done or call.op.run(call.layouts, xs), []
        fresh = (y.detach() if y is x else y for x, y in zip(xs, ys, strict=True))
        return torch.empty(0, dtype=torch.float32, device=xs[0].device), *fresh

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        name = ctx.call.name  # Only a plain collective has one.
        anchored = torch.is_grad_enabled() and (name or recorder.get() is None)
        anchor = ctx.saved_tensors[0] if anchored else None
        adjoint = _Application(ctx.call.op.adjoint(), ctx.call.layouts, name and f"{name}'")
        with adjoints.undoing(name):
            token, *grads = _Linear.apply(adjoint, anchor, *map(dense, cotangents))
        if anchored and name and is_tracked(token):
            adjoints.note(adjoint.layouts[0].mesh, adjoint.name, token)
        return None, None, *grads

    @staticmethod
    def jvp(ctx: Any, _: None, anchor: Tensor | None, *tangents: Tensor) -> Any:
        # torch turns forward mode off here, which would drop the tangents of an outer jvp.
        with torch_compat.forward_grad_enabled(True):
            return _Linear.apply(ctx.call, anchor, *tangents)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], call: _Application, anchor: Any, *xs: Tensor) -> Any:
        # All or none: which gradients are batched can differ between ranks that took branches.
        batched = batch_first(xs, dims[2:], info.batch_size)
        return _Linear.apply(call, anchor, *batched), (None, *[0] * len(xs))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, *tokens: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent, *map(torch.zeros_like, ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with torch_compat.forward_grad_enabled(True):
            return _Link.apply(*tangents)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *xs: Tensor) -> Any:
        return _Link.apply(*xs), dims[0]
