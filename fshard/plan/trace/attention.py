"""Stands in for `scaled_dot_product_attention` while recording, so that no mask is built.

A library that sees no values cannot tell that its mask is only causal, or only keeps documents
apart. It passes a dense one and repeats the key heads, and flash attention refuses any mask. This
undoes both. `fshard.plan.attention` says what runs instead.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.plan.attention import operators, ranges
from fshard.plan.attention.formula import Formula, dtype_of
from fshard.plan.attention.kernels import lse_dtype
from fshard.plan.attention.layout import Layout, arrange
from fshard.plan.ir.aten_ops import dim_order
from fshard.plan.ir.graph import Call, Ref, Value
from fshard.plan.trace import masks
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import Overrides
from fshard.plan.trace.repeated_heads import RepeatedHeads
from fshard.plan.trace.symbolic_shapes import hint
from fshard.utils import dispatch, torch_compat

_WIDEST_FLASH_HEAD = 256
_UNKNOWN_SHARE = 0.5
"""A mask that depends on the call is priced as a causal one."""


class MaskNeededError(Exception):
    """The function batches or differentiates attention's backward, which takes torch's own."""


class _Mask(NamedTuple):
    formula: Formula
    leaves: Sequence[Tensor]
    layout: Layout | Value
    """Or, if it depends on the call, the value that will hold it."""


class _Eager(NamedTuple):
    """What torch itself would do with a call of attention."""

    out: Tensor
    kernel: Any
    """The fused operator, if it would use one."""


class Attention:
    """One recording's. It falls back on what `inner` has for attention, or else on torch's."""

    def __init__(
        self,
        graph: GraphBuilder,
        wrote: Callable[[Tensor], bool],
        inner: Overrides,
        heads: RepeatedHeads,
        *,
        ranging: bool,
    ) -> None:
        self._graph, self._wrote, self._heads, self._ranging = graph, wrote, heads, ranging
        real = F.scaled_dot_product_attention
        self._real: Callable[..., Tensor] = inner.get(real, real)
        self._proved: dict[object, list[tuple[list[Tensor], Layout | None]]] = defaultdict(list)

    def overrides(self) -> Overrides:
        return {F.scaled_dot_product_attention: self._attend}

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend = functools.partial(self._real, dropout_p=dropout_p, is_causal=is_causal, **options)
        operands = query, key, value
        if attn_mask is None or is_causal or self._graph.in_branch:
            return attend(*operands, attn_mask)
        if dropout_p and attn_mask.is_floating_point():
            return attend(*operands, attn_mask)
        if not _is_usual(attn_mask, *operands, grouped=options.get("enable_gqa", False)):
            return attend(*operands, attn_mask)
        mask = self._examined(attn_mask, query, key)
        if mask is None:
            return attend(*operands, attn_mask)

        # Other kernels would make other draws, and `sdpa_kernel` may have ruled ours out.
        needs_torchs = dropout_p or not (self._ranging and torch.backends.cuda.flash_sdp_enabled())
        if isinstance(mask.layout, Layout) and (whole := mask.layout.whole):
            unmasked = self._unmasked(attend, *operands, causal=whole.causal)
            if needs_torchs or self._eager(unmasked).kernel:
                return unmasked()
        if needs_torchs:
            return attend(*operands, attn_mask)
        eager = self._eager(attend, *operands, attn_mask)
        key, value = self._heads.unrepeated(*operands) or (key, value)
        call = _RangedCall(self._graph, mask, eager, options.get("scale"))
        out: Tensor = _Forward.apply(call, *(x.to(eager.out.dtype) for x in (query, key, value)))[0]
        return out

    def _unmasked(
        self, attend: Callable[..., Tensor], query: Tensor, *xs: Tensor, causal: bool
    ) -> Callable[[], Tensor]:
        """The call that plain PyTorch would make if it knew that the mask is not needed."""
        grouped = _has_grouped_kernel(query) and self._heads.unrepeated(query, *xs)
        key, value = grouped or xs
        options = {"is_causal": causal, "enable_gqa": bool(key.shape[1] != query.shape[1])}
        return functools.partial(attend, query, key, value, **options)

    def _eager(self, attend: Callable[..., Tensor], *args: Tensor) -> _Eager:
        """Nothing is recorded. This also raises torch's own errors for bad arguments."""
        kernels = []

        def noting(op: Any, operands: Any, options: Any) -> Any:
            if op.__name__.startswith("_scaled_dot_product"):
                kernels.append(op)
            return op(*operands, **options)

        with self._graph.pause(), torch.no_grad(), dispatch.intercept(noting):
            return _Eager(attend(*args), next(iter(kernels), None))

    def _examined(self, mask: Tensor, query: Tensor, key: Tensor) -> _Mask | None:
        """Layers share a mask, or views of it that look alike, and it is examined only once."""
        graph, sizes = self._graph, (query.shape[0], query.shape[2], key.shape[2])
        is_cast = _is_autocast(mask) and mask.dtype not in (torch.bool, torch.float64)
        dtype = torch.get_autocast_dtype(mask.device.type) if is_cast else mask.dtype
        x = graph.fake(torch_compat.layers(mask)[-1])
        form = str((x.storage_offset(), x.shape, x.stride(), dtype, sizes))
        name = torch_compat.storage_id(x), form, self._wrote(x) and masks.last_change(graph, x)
        if name not in graph.masks:
            with torch_compat.no_transforms(), torch_compat.no_autocast(), torch.no_grad():
                found = masks.formula_of(graph, x, dtype)
                graph.masks[name] = found and _Mask(*found, self._layout(*found, sizes, x.device))
        examined: _Mask | None = graph.masks[name]
        return examined

    def _layout(
        self, formula: Formula, leaves: Sequence[Tensor], sizes: Sequence[int], device: torch.device
    ) -> Layout | Value:
        with torch_compat.no_dispatch_modes():
            layout = self._constant_layout(formula, leaves, sizes, device)
        # A plainly causal mask is so for any number of rows.
        if layout and (isinstance(sizes[0], int) or layout.whole):
            return layout
        made = Value()
        find = operators.FindLayout(formula, device, tuple(map(hint, sizes)))
        _emit(self._graph, find, [*sizes, *leaves], [made])
        return made

    def _constant_layout(
        self, formula: Formula, leaves: Sequence[Tensor], sizes: Sequence[int], device: torch.device
    ) -> Layout | None:
        """Many models build the same mask anew in each layer, and that is proved only once."""
        batch, queries, keys = hint(sizes[0]), sizes[1], sizes[2]
        fixed = isinstance(queries, int) and isinstance(keys, int)
        vectors = masks.constants(self._graph, leaves) if fixed else None
        if vectors is None:
            return None
        alike = self._proved[formula, batch, queries, keys, device, *(x.dtype for x in vectors)]
        for earlier, layout in alike:
            if all(map(torch.equal, earlier, vectors)):
                return layout
        found = ranges.prove(formula, vectors, queries, keys)
        alike.append((vectors, arrange(found, batch, keys, device) if found.exact.all() else None))
        return alike[-1][1]


@dataclass(frozen=True)
class _RangedCall:
    """Records one call of attention as the operators that need no dense mask."""

    graph: GraphBuilder
    mask: _Mask
    eager: _Eager
    scale: float | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        # The function may rely on the strides that it gets in eager mode.
        order = dim_order([hint(step) for step in self.eager.out.stride()])
        out = self._blank((*q.shape[:3], v.shape[3]), order, q.dtype, q.device)
        lse = self._blank(q.shape[:3], (0, 1, 2), lse_dtype(q.dtype), q.device)
        save, kernel = self.graph.save, self.eager.kernel
        saved = bool(save and kernel and save(kernel))  # `remat` knows only torch's operators.
        return self._record(
            operators.Forward(*self._settings(), order), (q, k, v), (out, lse), saved
        )

    def backward(self, *operands: Tensor) -> tuple[Tensor, ...]:
        order = operators.TOKENS_FIRST
        grads = tuple(self._blank(x.shape, order, x.dtype, x.device) for x in operands[1:4])
        return self._record(operators.Backward(*self._settings()), operands, grads, saved=False)

    def _settings(self) -> tuple[Formula, float | None, bool, float]:
        formula, leaves, layout = self.mask
        additive = dtype_of(formula, leaves).is_floating_point
        share = layout.share if isinstance(layout, Layout) else _UNKNOWN_SHARE
        return formula, self.scale, additive and self.eager.kernel is None, share

    def _blank(
        self, shape: Sequence[int], order: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with self.graph.pause():
            return torch.empty_permuted(shape, order, dtype=dtype, device=device)

    def _record(
        self, target: Any, operands: Sequence[Tensor], results: tuple[Tensor, ...], saved: bool
    ) -> tuple[Tensor, ...]:
        args = [*operands, self.mask.layout, *self.mask.leaves]
        _emit(self.graph, target, args, list(map(self.graph.define, results)), saved=saved)
        return results


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(call: _RangedCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return call.forward(q, k, v)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.call = inputs[0]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Backward.apply(ctx.call, grad, *ctx.saved_tensors)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(call: _RangedCall, *operands: Tensor) -> tuple[Tensor, ...]:
        return call.backward(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise MaskNeededError

    jvp = vmap = backward


def _emit(
    graph: GraphBuilder, target: Any, args: Sequence[Any], outs: Sequence[Value], **traits: Any
) -> None:
    reads: list[Value] = []
    template = []
    for x in args:
        if isinstance(x, Value | Tensor | torch.SymInt):
            template.append(Ref(len(reads)))
            reads.append(x if isinstance(x, Value) else graph.value(x))
        else:
            template.append(x)
    unpack = "{}" if len(outs) == 1 else f"[{', '.join(['{}'] * len(outs))}]"
    graph.emit(target, reads, outs, Call(template, {}, unpack), **traits)


def _is_usual(mask: Tensor, query: Tensor, key: Tensor, value: Tensor, *, grouped: bool) -> bool:
    """Whether a call has the form that this module handles. torch runs or refuses the rest."""
    if not torch_compat.only_grad_transforms():
        return False
    if any(x.ndim != 4 or not all(map(_is_known, x.shape)) for x in (query, key, value)):
        return False
    batch, heads, queries, _ = query.shape
    if key.shape[:3] != value.shape[:3] or key.shape[0] != batch or 1 in (queries, key.shape[2]):
        return False
    heads_fit = grouped or key.shape[1] in (1, heads)
    return heads_fit and _is_mask_for(mask, (batch, heads, queries, key.shape[2]), query.device)


def _is_mask_for(mask: Tensor, scores: Sequence[int], device: torch.device) -> bool:
    if not 2 <= mask.ndim <= 4 or mask.device != device or not all(map(_is_known, mask.shape)):
        return False
    fits = all(n in (1, full) for n, full in zip(mask.shape, scores[-mask.ndim :], strict=True))
    is_learned = any(x.requires_grad for x in torch_compat.layers(mask))
    return fits and not is_learned and (mask.dtype == torch.bool or mask.is_floating_point())


def _is_known(size: Any) -> bool:
    """Whether a size is positive, and does not depend on data."""
    recorded = size.node.hint if isinstance(size, torch.SymInt) else size
    return bool(recorded)


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _has_grouped_kernel(query: Tensor) -> bool:
    """Whether torch has a fused kernel for fewer key heads than query heads."""
    narrow = query.dtype.itemsize == 2 or _is_autocast(query)
    fused = query.is_cpu or (narrow and query.shape[-1] <= _WIDEST_FLASH_HEAD)
    return fused and torch.backends.cuda.flash_sdp_enabled()
