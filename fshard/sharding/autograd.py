"""Differentiation and batching rules for every linear map, written once.

A linear map is its own tangent, its cotangent is its adjoint, and since dims count from the end it
needs nothing for a leading batch dim. Each rule calls `_Linear` again, so they nest to any order.

Tokens and anchors. Autograd runs only the nodes that lie between the loss and an input. But a
gather's backward is a reduce-scatter, which every rank must join, even one that used no weight:

    fshard.fsdp(lambda w, x: (x @ w).sum() if x.any() else x.sum())

So we add edges to the graph that carry no values. A token is an empty tensor that `_Linear` gives
beside its results: an edge out of the node. `fsdp` has its function's results depend on the token
(`link`), so backward reaches the node on every rank, with zeros for cotangents if need be.

An anchor is a tensor that `_Linear` takes and ignores: an edge into the node, which keeps the node
in the graph though its operands are constants on this rank. An adjoint is anchored on the token of
its forward call, so that a second derivative leads back through both.

    shard --> gather --> weight --> ... --> link --> loss
                 '-----> token --------------^
                           '--(as anchor)--> reduce-scatter --> gradient

The catch is those zeros, since zero times inf is NaN. So no token of a plain collective, such as a
`psum` of a metric, is linked. Backward starts from it only if some rank needs that (`adjoints.py`).
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fshard.core.context import grad_context, recorder
from fshard.core.layout import Layout
from fshard.distributed.eager import Agreement
from fshard.sharding import adjoints
from fshard.utils import torch_compat


class LinearOp(Protocol):
    """A linear map, applied to each of several tensors under its own layout, or pair of them."""

    @property
    def run(self) -> Callable[[Sequence[Any], Sequence[Tensor]], list[Tensor]]: ...

    @property
    def adjoint(self) -> Callable[[], "LinearOp"]: ...


class PlainOp(Protocol):
    """A `LinearOp` that is one collective on plain tensors, which the user has called."""

    def run(
        self, layouts: Sequence[Layout], xs: Sequence[Tensor], agreement: Agreement = ...
    ) -> list[Tensor]: ...

    def adjoint(self) -> "PlainOp": ...


def apply(op: LinearOp, layouts: Sequence[Any], xs: Sequence[Tensor]) -> list[Tensor]:
    """`op` of `xs`, differentiably."""
    return list(map(_masked, apply_with_tokens(op, layouts, xs)[0]))


def apply_plain(op: PlainOp, layout: Layout, x: Tensor) -> Tensor:
    """`apply` for a collective on a plain tensor, whose result only some ranks may use."""
    tracked = torch.is_grad_enabled() and is_tracked(x)
    tracking = adjoints.Tracking(here=tracked)
    call = _Application(op, [layout], agreement=tracking.agreement)
    if is_traced([x]):
        token, y = _Linear.apply(call, None, x)
    else:
        token, (y,) = None, call.run([x])
    call.name = tracking.finish(layout.mesh)
    if tracking.anywhere:
        constant = not tracked and torch.is_grad_enabled() and is_inexact(x)
        anchor = None if is_transformed() else grad_context.get().anchor
        if anchor is None:
            adjoints.refuse_constants(layout.mesh, constant=constant)
        elif constant:  # Its result joins the graph, as its peers' do.
            call.done = [y]
            token, y = _Linear.apply(call, anchor, x)
    reachable = token is not None and is_tracked(token)
    adjoints.log_collective(layout.mesh, call.name, token if reachable else None)
    return _masked(y)


def apply_plain_each(op: PlainOp, layouts: Sequence[Layout], xs: Sequence[Tensor]) -> list[Tensor]:
    """`apply_plain` for several tensors, which share a collective unless any may be differentiated.

    A shared adjoint would send zeros back through a result that no loss uses.
    """
    if len(xs) < 2 or grad_context.get().collective_logs or is_traced(xs):
        return [apply_plain(op, layout, x) for layout, x in zip(layouts, xs, strict=True)]
    return op.run(layouts, xs)


def _masked(x: Tensor) -> Tensor:
    microbatch = grad_context.get().microbatch
    return microbatch.masked(x) if microbatch is not None and is_tracked(x) else x


def apply_with_tokens(
    op: LinearOp, layouts: Sequence[Layout], xs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """`op` of `xs`, and the tokens of its nodes."""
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


def unlinked(x: Any) -> Any:
    """`x` as a constant again, if it requires a gradient only because `fsdp` returned it."""
    was_constant = getattr(getattr(x, "grad_fn", None), "links_constant", False)
    return x.detach() if was_constant and not is_transformed() else x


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
    """For each level of `torch.func`, and for plain autograd, whether it differentiates `x`."""
    return tuple(layer.requires_grad for layer in torch_compat.layers(x))


class _Application:
    """A map with its layouts, as one object that `torch.func` does not look into."""

    def __init__(
        self, op: Any, layouts: Sequence[Layout], name: str = "", agreement: Agreement | None = None
    ) -> None:
        self.op, self.layouts = op, layouts
        self.name, self._agreement = name, agreement
        """Only a `PlainOp` has these."""
        self.done: list[Tensor] = []
        """Its results, if it has run already and only lacks its node."""

    def run(self, xs: Sequence[Tensor]) -> Any:
        if self._agreement is None:
            return self.op.run(self.layouts, xs)
        return self.op.run(self.layouts, xs, self._agreement)

    def adjoint(self) -> "_Application":
        op, name = self.op.adjoint(), self.name
        if not name:
            return _Application(op, self.layouts)
        return _Application(op, self.layouts, f"{name}'", adjoints.begin_adjoint(name))


class _Linear(torch.autograd.Function):
    """Takes an anchor and the operands, and returns a token and the results."""

    @staticmethod
    def forward(call: _Application, anchor: Tensor | None, *xs: Tensor) -> tuple[Tensor, ...]:
        ys, call.done = call.done or call.run(xs), []
        fresh = (y.detach() if y is x else y for x, y in zip(xs, ys, strict=True))
        return torch.empty(0, dtype=torch.float32, device=xs[0].device), *fresh

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        adjoint = ctx.call.adjoint()
        # In a recording every rank takes one path through the weights, and needs no such edge.
        anchored = torch.is_grad_enabled() and (adjoint.name or recorder.get() is None)
        anchor = ctx.saved_tensors[0] if anchored else None
        token, *grads = _Linear.apply(adjoint, anchor, *map(dense, cotangents))
        if anchored and adjoint.name and is_tracked(token):
            adjoints.log_collective(adjoint.layouts[0].mesh, adjoint.name, token)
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
        ctx.links_constant = not inputs[0].requires_grad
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
