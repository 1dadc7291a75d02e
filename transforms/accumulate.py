"""`accumulate`: the value and gradient of a loss, one microbatch at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fshard.core.context import changed_grad_context, effect, is_differentiating, recorder
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.distributed.agreement.failure import spreading
from fshard.sharding import pytree
from fshard.sharding.autograd import apply, dense, is_traced, is_transformed
from fshard.sharding.blocks import possible_blocks
from fshard.sharding.collectives import pmean
from fshard.sharding.gather import Gathered, Gathering, offload_shards, zeros_like
from fshard.sharding.primitives import Scatter
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, local_tensor, with_local
from fshard.transforms.grad import Constants, differentiable_leaves, gradients, mesh_of
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf
from fshard.utils.object_graph import named_after

Weight = Callable[[Tree], Tensor | float]


def accumulate(
    f: Callable[..., Any],
    microbatches: int,
    *,
    weight: Weight | None = None,
    has_aux: bool = False,
    reduce: Literal["each", "once"] = "each",
) -> Callable[..., Any]:
    """Gradient accumulation: `value_and_grad`, one microbatch at a time.

    Args:
        f: A loss `f(params, batch, *rest)`.
        microbatches: How many pieces `batch` is split into, on dim 0.
        weight: `weight(microbatch)` weighs it, say by its count of tokens. Without it, ranks count
            equally and a microbatch by its rows.
        has_aux: Whether `f` returns `(scalar, aux)`. The result then has one `aux` for each
            microbatch.
        reduce: "each" reduces gradients after every microbatch. "once" keeps them in full until the
            last.

    Returns:
        A function like that of `value_and_grad`, for the weighted mean over microbatches and ranks.

    Example:
        >>> value, grads = fshard.accumulate(fshard.fsdp(loss), 2)(params, x)
    """
    check_count(microbatches)
    if reduce not in ("each", "once"):
        raise FshardError(f'reduce is {reduce!r}. Pass "each" or "once".')

    @named_after(f)
    def transformed(params: Tree, batch: Tree, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = differentiable_leaves(params)
        run = MicrobatchRunner(
            lambda params, piece: f(params, piece, *args, **kwargs),
            leaves,
            structure,
            weighted=weight is not None,
            has_aux=has_aux,
        )
        with spreading(mesh := mesh_of(leaves)):
            return accumulated(run, batch, mesh)

    def accumulated(run: MicrobatchRunner, batch: Tree, mesh: Mesh | None) -> Any:
        pieces = split(batch, microbatches)
        factors = scales(pieces, weight, mesh)
        sums = Sums(run.leaves, once=reduce == "once", count=microbatches)

        def microbatch(row: tuple[Tree, Tensor]) -> tuple[Tensor, Tree]:
            done = run(*row, sums.sinks)
            sums.add(done.grads, done.diverted)
            return done.value, done.aux

        rows, active = list(zip(pieces, factors, strict=True)), recorder.get()
        repeats = active is not None and sums.in_place and microbatches > 1
        results = active.repeat(microbatch, rows) if active and repeats else map(microbatch, rows)
        values, aux = zip(*results, strict=True)
        value = torch.stack(values).mean()
        grads = run.structure.unflatten(sums.means())
        value = value if mesh is None else pmean(value, mesh)
        return run.constants.severing(((value, aux) if has_aux else value, grads))

    return transformed


def check_count(microbatches: int) -> None:
    if type(microbatches) is not int or microbatches < 1:
        raise FshardError(f"microbatches is {microbatches!r}. Pass a whole number, 1 or more.")


class MicrobatchResult(NamedTuple):
    value: Tensor
    aux: Tree
    grads: list[Tensor | None]
    """Of the leaves, and then of the sinks."""
    diverted: dict[int, torch.dtype]
    """The numbers of the sinks that a gather has taken, and the dtype that it gave."""


@dataclass(frozen=True)
class MicrobatchRunner:
    """Differentiates `loss(params, piece)` for the microbatches of one call."""

    loss: Callable[[Tree, Tree], Any]
    leaves: Sequence[Any]
    structure: pytree.Structure
    weighted: bool
    has_aux: bool
    constants: Constants = field(default_factory=Constants)

    def __call__(
        self, piece: Tree, factor: Tensor, sinks: Sequence[tuple[int, Layout]], uncast: bool = False
    ) -> MicrobatchResult:
        """The value and the gradients, times `factor`.

        A sink is an input of the global shape, which takes the gradient of a leaf that is gathered
        in a certain layout. That gradient is not reduced. If `uncast`, it keeps the gather's dtype.
        """
        leaves, has_weight = self.leaves, factor > 0 if self.weighted else None
        hooks, inputs = _Microbatch(has_weight), list(map(local_tensor, leaves))
        for i, layout in sinks:
            zero = torch.zeros((), dtype=leaves[i].dtype, device=layout.mesh.device)
            inputs.append(zero.expand(layout.global_shape(inputs[i].shape)))

        def loss(*xs: Tensor) -> Any:
            for sink in xs[len(leaves) :] if uncast else ():
                sink.grad_dtype = None
            pairs = zip(sinks, xs[len(leaves) :], strict=True)
            hooks.divert((xs[i], layout.mesh, sink) for (i, layout), sink in pairs)
            return self.loss(self.structure.unflatten(map(with_local, leaves, xs)), piece)

        with changed_grad_context(microbatch=hooks):
            value, aux, grads = gradients(loss, inputs, self.has_aux, self.constants, factor)
        for i, x in enumerate(leaves):
            if isinstance(x, Tensor) and (grad := grads[i]) is not None:
                grads[i] = _mask_nonfinite(grad, has_weight)
        value = value.to(torch.promote_types(value.dtype, torch.float32))
        value = _mask_nonfinite(value, has_weight) * factor.to(value.dtype)
        return MicrobatchResult(value, aux, grads, hooks.diverted)


def split(batch: Tree, count: int) -> list[Tree]:
    """`count` pieces of `batch`, as even as its rows allow. Each gets all that has no rows."""
    leaves, structure = pytree.flatten(batch)
    named = zip(pytree.paths(structure), leaves, strict=True)
    lengths = {path: x.shape[0] for path, x in named if has_rows(x)}
    if not lengths:
        raise FshardError("The batch has no tensor to split. Pass it as the second argument.")
    (first, rows), *others = lengths.items()
    for path, length in others:
        if length != rows:
            raise FshardError(
                f"The batch has {rows} rows in {leaf(first)} but {length} in {leaf(path)}. "
                "Pass what should not be split as a later argument."
            )
    if rows < count:
        raise FshardError(
            f"The batch has {rows} rows in {leaf(first)}, too few for {count} microbatches. "
            "Use fewer microbatches, or a larger batch."
        )
    columns = [x.tensor_split(count) if has_rows(x) else [x] * count for x in leaves]
    return [structure.unflatten(row) for row in zip(*columns, strict=True)]


def has_rows(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


def scales(
    pieces: Sequence[Tree], weight: Weight | None, mesh: Mesh | None, *, whole: bool = False
) -> list[Tensor]:
    """Each piece's weight over the mean weight. Equal pieces get 1, which no dtype rounds.

    The mean is over all ranks' pieces, unless these are the `whole` batch already.
    """
    firsts = [next(filter(has_rows, pytree.leaves(piece))) for piece in pieces]
    device = firsts[0].device if mesh is None else mesh.device
    given = [x.shape[0] for x in firsts] if weight is None else list(map(weight, pieces))
    weights = torch.stack([_scalar(w, device) for w in given])
    mean = weights.mean()
    if weight is not None:
        invalid = (~(weights >= 0) | weights.isinf()).any().to(mean.dtype)
        both = torch.stack([mean, invalid])
        mean, invalid = (both if mesh is None or whole else pmean(both, mesh)).unbind()
        effect(_check_weights, torch_compat.bare(invalid))
    return list((weights / torch.where(mean > 0, mean, 1)).unbind())


def _scalar(weight: Any, device: torch.device) -> Tensor:
    if not isinstance(weight, Tensor):
        return torch.full((), weight, dtype=torch.float64, device=device)
    if weight.numel() != 1:
        raise FshardError(
            f"weight returned shape {tuple(weight.shape)}. Return one number per microbatch."
        )
    return weight.detach().reshape(()).to(device, torch.float64)


def _check_weights(invalid: Tensor) -> None:
    with torch_compat.no_transforms():
        if invalid.any():
            raise FshardError(
                "On some rank, a microbatch's weight is negative or not finite. "
                "Make `weight` return a count, 0 or more."
            )


class Sums:
    """The running sums of one call's gradients, in the stored dtype.

    To reduce once, each sharded leaf is given a sink. So is each block that `local=` could make of
    it. What does not come through a gather is reduced as it comes.
    """

    def __init__(self, leaves: Sequence[Any], *, once: bool, count: int) -> None:
        self._leaves, self._count = leaves, count
        self.in_place = not is_differentiating() and not is_traced(list(map(local_tensor, leaves)))
        # A sink would hide the parameters from an outer derivative.
        defers = once and self.in_place
        self.sinks = [
            (i, layout)
            for i, x in enumerate(leaves)
            if defers and isinstance(x, Sharded)
            for layout in possible_blocks(x.layout)
            if layout.parent is None or layout.mesh.size > 1
        ]
        self._diverted: set[int] = set()
        self._used: set[int] = set()
        self._totals: dict[int, Tensor] = {}
        if recorder.get() is not None and self.in_place:
            # A recorded microbatch is repeated, so its sums must exist before the first.
            self._totals = {i: self._zeros(i) for i in range(len(leaves) + len(self.sinks))}

    def add(self, grads: Sequence[Tensor | None], diverted: Iterable[int]) -> None:
        self._diverted.update(diverted)
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            grad = dense(grad)
            self._used.add(i)
            if not self.in_place:
                self._totals[i] = self._totals[i] + grad if i in self._totals else grad
                continue
            if i not in self._totals:
                self._totals[i] = self._zeros(i)
            self._totals[i].add_(grad)
            host_memory.release(self._totals[i], grad)

    def means(self) -> list[Any]:
        totals = {i: self._totals[i] for i in self._used}
        # Eagerly, ranks may have used different leaves. A recording is the same on all.
        first = len(self._leaves)
        sinks = [
            (i, layout, self._totals[j] if j in self._used else self._zeros(j))
            for j, (i, layout) in enumerate(self.sinks, first)
            if j in self._used or (recorder.get() is None and j - first in self._diverted)
        ]
        means = apply(Scatter, [at for _, at, _ in sinks], [total for *_, total in sinks])
        parts = offload_shards([self._leaves[i].layout for i, *_ in sinks], means)
        for (i, *_), part in zip(sinks, parts, strict=True):
            totals[i] = totals[i].add_(part.local_tensor) if i in totals else part.local_tensor
        return [
            with_local(x, self._divided(totals[i])) if i in totals else zeros_like(x)
            for i, x in enumerate(self._leaves)
        ]

    def _divided(self, total: Tensor) -> Tensor:
        if not self.in_place:
            return total / self._count
        host_memory.release(total.div_(self._count))
        return total

    def _zeros(self, i: int) -> Tensor:
        if i < len(self._leaves):
            return local_tensor(zeros_like(self._leaves[i]))
        i, layout = self.sinks[i - len(self._leaves)]
        x = self._leaves[i]
        shape = layout.global_shape(x.local_tensor.shape)
        return torch.zeros(shape, dtype=x.dtype, device=layout.mesh.device)


class _Microbatch:
    """The `Microbatch` of the gradient's context. It gets between a weight and its reduction.

    A microbatch without weight, such as one of padding alone, has a loss of 0 / 0. Unless it
    `has_weight`, its gradients are masked, before a reduction can spread the NaN to other ranks.

    A shard may have a sink (see `MicrobatchRunner`), to which its full gradient is diverted.
    It has one for each mesh over which it may be gathered, since `local=` makes that a block.
    """

    def __init__(self, has_weight: Tensor | None) -> None:
        self._has_weight, self._sinks = has_weight, WeakIdKeyDictionary()
        self.diverted: dict[int, torch.dtype] = {}

    def divert(self, sinks: Iterable[tuple[Tensor, Mesh, Tensor]]) -> None:
        for number, (shard, mesh, sink) in enumerate(sinks):
            self._sinks.setdefault(shard, {})[mesh] = number, sink

    def gather(self, leaves: Sequence[Sharded], how: Gathering) -> Gathered:
        sinks = list(map(self._sink, leaves))
        inputs = [
            x if sink is None else Sharded(x.local_tensor.detach(), x.layout)
            for x, sink in zip(leaves, sinks, strict=True)
        ]
        fulls, tokens = how(inputs)
        pairs = zip(fulls, sinks, strict=True)
        fulls = [x if sink is None else _Divert.apply(x, sink) for x, sink in pairs]
        return list(map(self.masked, fulls)), tokens

    def note_derived(self, shard: Tensor, source: Tensor) -> None:
        self._sinks[shard] = self._sinks.get(source, {})

    def _sink(self, x: Sharded) -> Any:
        found = None if is_transformed() else self._sinks.get(x.local_tensor, {}).get(x.layout.mesh)
        if found is None:
            return None
        number, sink = found
        self.diverted[number] = torch.promote_types(self.diverted.get(number, x.dtype), x.dtype)
        return sink

    def masked(self, x: Tensor) -> Any:
        masked = self._has_weight is not None and x.is_floating_point()
        return _MaskGrad.apply(x, self._has_weight) if masked else x


class _Divert(torch.autograd.Function):
    """`full`, with its gradient sent to `sink`."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, sink: Tensor) -> Tensor:
        return full.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent


class _MaskGrad(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, has_weight: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])
        # A backward() within the loss frees saved tensors. Only a transform's must be saved.
        ctx.has_weight = inputs[1] if len(torch_compat.layers(inputs[1])) == 1 else None

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        has_weight = ctx.saved_tensors[0] if ctx.has_weight is None else ctx.has_weight
        return _mask_nonfinite(cotangent, has_weight), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor | None) -> Tensor:
        return tangent


def _mask_nonfinite(x: Tensor, has_weight: Tensor | None) -> Tensor:
    """Unless `has_weight`, zero in place of what is not finite."""
    if has_weight is None:
        return x
    return torch.where(has_weight, dense(x), dense(x).nan_to_num(0, 0, 0))
