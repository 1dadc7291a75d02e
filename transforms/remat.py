"""`remat`: keep a function's inputs, and compute the rest again in backward.

There are three ways in. Under `jit` a pass repeats the recorded operations. Under plain autograd
`torch.utils.checkpoint` drops the saved tensors. `torch.func` refuses the hooks which that takes,
so there `_rerun_in_backward` replaces the function's graph by a node that runs it again. In the
last two, Python runs a second time, and `_Replay` sees that it does the same.
"""

import contextlib
import copy
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from fshard.core.context import changed_grad_context, grad_context, recorder
from fshard.core.mesh import Mesh
from fshard.sharding import pytree
from fshard.sharding.autograd import is_inexact, is_tracked, is_transformed
from fshard.sharding.gather import derived
from fshard.sharding.pytree import map_arguments
from fshard.sharding.severed import graph_nodes
from fshard.sharding.sharded import Sharded, is_array, is_differentiable, local_tensor, with_local
from fshard.sharding.streaming import Streaming
from fshard.utils import deferred, dispatch, torch_compat
from fshard.utils.errors import FshardError
from fshard.utils.object_graph import named_after, reachable
from fshard.utils.rng_state import generator_states, set_generators
from fshard.utils.tensors import differs

R = TypeVar("R")
Policy = Callable[[Any], bool]
_Observer = Callable[[Any, Sequence[Any], Sequence[Tensor]], None]
"""Sees an operator, its arguments and its results."""
_DEVICES = ("cpu", "cuda")
_SUMS = 61
"""The length of a checksum. It is prime, so that it shares no period with a tensor's rows."""


def remat(f: Callable[..., R], *, save: Policy | None = None) -> Callable[..., R]:
    """Activation checkpointing: keeps the inputs, and computes the rest again in backward.

    It makes the same random draws, and updates buffers only once. Without `jit`, `f` runs again,
    and a result that differs from the first is an error. Directly under `vmap`, and in forward
    mode, it saves nothing.

    Args:
        f: The function, such as one block of a model.
        save: `save(operator)` says whether to keep the results of an operator, such as
            `torch.ops.aten.mm.default`, and not to compute them again.

    Returns:
        A function with the same values and gradients.

    Example:
        >>> grads = fshard.grad(fshard.fsdp(fshard.remat(loss)))(params, x)
    """
    if save is not None and not callable(save):
        raise FshardError(
            f"save is {save!r}. Pass a function of an operator, such as "
            "`lambda op: op is torch.ops.aten.mm.default`."
        )
    if isinstance(f, Streaming):
        return f.under(lambda g: remat(g, save=save))

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        active = recorder.get()
        if active is not None:
            with active.recomputed(save):
                return f(*args, **kwargs)
        plain = not is_transformed()
        if torch_compat.forward_mode() or not (plain or torch_compat.innermost_transform_is_grad()):
            return f(*args, **kwargs)
        if not torch.is_grad_enabled():
            return f(*args, **kwargs)

        inputs = [local_tensor(x) for x in pytree.leaves((args, kwargs)) if is_array(x)]
        title = getattr(f, "__name__", "a function")
        replay = _Replay(_of_tensors(f, args, kwargs), title, save)
        if not plain:
            return _rerun_in_backward(replay, inputs)
        with checkpoint.set_checkpoint_early_stop(False):
            return checkpoint.checkpoint(
                replay,
                *inputs,
                use_reentrant=False,
                preserve_rng_state=False,
                determinism_check="none",
            )

    return transformed


def _of_tensors(f: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """`f` as a function of the tensors in its arguments. The first call gets the caller's other
    objects. Later calls get copies of these as they were, since `f` may update one (a cache)."""
    unused, snapshot = [(args, kwargs)], _copy_around_tensors((args, kwargs))

    def at(*xs: Tensor) -> Any:
        a, k = unused.pop() if unused else _copy_around_tensors(snapshot)
        a, k = map_arguments(a, k, is_array, lambda old: map(_replaced, old, xs))
        return f(*a, **k)

    return at


def _copy_around_tensors(value: Any) -> Any:
    shared = reachable(value, (Tensor, Sharded, nn.Module, types.FunctionType, Mesh))
    try:
        return copy.deepcopy(value, {id(x): x for x in shared})
    except TypeError:  # Such as a lock or a file. If it matters, the replay will differ and raise.
        return value


def _replaced(like: Tensor | Sharded, x: Tensor) -> Tensor | Sharded:
    return derived(like, x) if isinstance(like, Sharded) else x


class _Replay:
    """Wraps `fn`, so that it can be run again as it ran the first time.

    Each later call sees the generators, the autocast state and the tensors that `fn` overwrites as
    the first did, and leaves them as it found them. Python state cannot be put back, and a change
    in it would give wrong gradients silently. So each later run is compared with the first.
    """

    def __init__(self, fn: Callable[..., Any], name: str, save: Policy | None) -> None:
        self._fn, self._name, self._saved = fn, name, _SavedResults(save)
        self._generators = generator_states()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in _DEVICES
            if kind == "cpu" or torch.cuda.is_initialized()
        ]
        self._microbatch = grad_context.get().microbatch
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._op_log = _OpLog()
        self._checksums: list[Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._checksums is None:
            with _logging_writes(
                self._overwritten, self._op_log.observer(inputs), self._saved.keep
            ):
                result = self._fn(*inputs)
            self._checksums = _checksums(result)
            return result
        op_log = _OpLog()
        try:
            with self._as_at_first(op_log.observer(inputs)):
                result = self._fn(*inputs)
        except (RuntimeError, LookupError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._refusal(f"the error `{str(error).partition(chr(10))[0]}`") from error
        checksums = _checksums(result)
        with torch_compat.no_transforms():
            other = len(checksums) != len(self._checksums) or _any_differ(
                checksums, self._checksums
            )
            for outcome, flag in [("another result", other), *self._op_log.differences(op_log)]:
                deferred.raise_if(flag, self._refusal(outcome))
        return result

    def _refusal(self, outcome: str) -> FshardError:
        return FshardError(
            f"remat ran {self._name} again in backward and got {outcome}. Python state that it "
            "reads (an attribute, a cache, Python's `random`) must have changed after forward. "
            "Pass that state as an argument, or use jit."
        )

    @contextlib.contextmanager
    def _as_at_first(self, observe: _Observer) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(set_generators, generator_states())
            set_generators(self._generators)
            undo: list[tuple[Tensor, Tensor]] = []
            stack.callback(_restore, undo)
            with torch_compat.no_transforms(), torch.no_grad():
                undo += [(x, x.clone()) for x, _ in self._overwritten]
            _restore(self._overwritten)
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            stack.enter_context(changed_grad_context(microbatch=self._microbatch, recomputing=True))
            stack.enter_context(_logging_writes(undo, observe, self._saved.replaying()))
            yield


@contextlib.contextmanager
def _logging_writes(
    log: list[tuple[Tensor, Tensor]], observe: _Observer, run: dispatch.Handler
) -> Iterator[None]:
    """Logs each tensor from outside that is written within, with its contents beforehand."""
    ours: set[int] = set()

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        written = dispatch.written(op, args, kwargs)
        for x in written:
            if torch_compat.storage_id(x) not in ours and torch.Tag.inplace_view not in op.tags:
                log.append((x.data, x.clone()))
        result = run(op, args, kwargs)
        made = _strided(result)
        observe(op, [*args, *kwargs.values()], made)
        if not op.is_view or op is torch.ops.aten.lift_fresh.default:
            ours.update(torch_compat.storage_id(y) for y in made if id(y) not in map(id, written))
        return result

    # Whether a cast is cached changes which tensors are saved, so neither run may use the cache.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with dispatch.intercept(handle):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _restore(log: Sequence[tuple[Tensor, Tensor]]) -> None:
    with torch_compat.no_transforms(), torch.no_grad():
        for x, contents in reversed(log):
            x.data.copy_(contents)


def _checksums(result: Any) -> list[Tensor]:
    """A few sums for each tensor in `result`, to which every element adds, and then its norm."""
    bare = [torch_compat.bare(local_tensor(x)) for x in pytree.leaves(result) if is_array(x)]
    with torch_compat.no_transforms(), torch.no_grad(), torch_compat.no_autocast():
        return [_checksum(x) for x in bare if is_inexact(x) and x.numel()]


def _checksum(x: Tensor) -> Tensor:
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1)
    wide, end = torch.promote_types(flat.dtype, torch.float32), len(flat) - len(flat) % _SUMS
    sums = flat[:end].view(-1, _SUMS).sum(0, dtype=wide)
    # Some GPU kernels round differently from run to run.
    slack = torch.linalg.vector_norm(flat, dtype=wide) * (2 * torch.finfo(flat.dtype).eps)
    return torch.cat([sums, flat[end:].to(wide), slack[None]])


def _any_differ(checksums: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor | bool:
    """On a GPU, a flag that has not been read."""
    found: Tensor | bool = False
    for a, b in zip(checksums, others, strict=True):
        if a.shape != b.shape or a.dtype != b.dtype:
            return True
        slack = 0 if a.is_cpu else a[-1].nan_to_num(posinf=0)
        found = (differs(a, b) & ~((a - b).abs() <= slack)).any() | found
    return found


class _OpLog:
    """What one run did to the tensors that are being differentiated.

    Two runs can give the same result and other gradients, as when the scale of a straight-through
    estimator has changed. Their operators then show it.
    """

    def __init__(self) -> None:
        self._ops: list[Any] = []
        self._numbers: list[str] = []
        self._closed_over: list[list[weakref.ref[Tensor]]] = []

    def observer(self, inputs: Sequence[Tensor]) -> _Observer:
        bare = [torch_compat.bare(x) for x in inputs]
        derived = {torch_compat.storage_id(x): True for x in bare if x.layout == torch.strided}

        def observe(op: Any, args: Sequence[Any], made: Sequence[Tensor]) -> None:
            read = _strided(args)
            known = [derived.get(torch_compat.storage_id(x)) for x in read]
            matters = any(known) or any(x.requires_grad for x in read)
            if op.is_view:
                return
            derived.update(dict.fromkeys(map(torch_compat.storage_id, made), matters))
            if matters and any(map(is_inexact, made)):
                self._ops.append(op)
                self._numbers.append(
                    repr([x for x in args if isinstance(x, int | float | complex)])
                )
                outside = (x for x, seen in zip(read, known, strict=True) if seen is None)
                self._closed_over.append([weakref.ref(x) for x in outside if type(x) is Tensor])

        return observe

    def differences(self, later: "_OpLog") -> Iterator[tuple[str, Tensor | bool]]:
        """What may differ, each with whether it does.

        Other operators are no difference in themselves, since the first run may fill a cache.
        """
        if self._ops != later._ops:
            return
        columns = self._numbers, later._numbers, self._closed_over, later._closed_over
        for op, first, second, olds, news in zip(self._ops, *columns, strict=True):
            if first != second:
                yield f"{op.__name__} with {second[1:-1]} in place of {first[1:-1]}", True
            for old, new in zip(olds, news, strict=True) if len(olds) == len(news) else ():
                if (a := old()) is not None and (b := new()) is not None and a is not b:
                    flag = a.shape != b.shape or differs(a, b).any()
                    yield f"{op.__name__} on another closed-over tensor", flag


@dataclass
class _SavedCall:
    result: Any
    """`None` once the function has written to it."""
    generators: list[tuple[torch.Generator, Tensor]]
    """As a random operator left them."""


class _SavedResults:
    """The results that `save` keeps from the first run, for any number of later ones.

    Calls are matched in order, among those of one operator on operands of the same form.
    """

    def __init__(self, save: Policy | None) -> None:
        self._save = save
        self._calls: dict[object, list[_SavedCall]] = defaultdict(list)
        self._holders: dict[int, _SavedCall] = {}

    def keep(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs an operator of the first run."""
        result = op(*args, **kwargs)
        if self._save is None:
            return result
        written = dispatch.written(op, args, kwargs)
        for storage in map(torch_compat.storage_id, written):
            if storage in self._holders:
                self._holders.pop(storage).result = None
        made = _strided(result)
        operands = set(map(torch_compat.storage_id, _strided(args)))
        fresh = set(map(torch_compat.storage_id, made)) - operands
        if made and len(fresh) == len(made) and not written and self._save(op):
            call = _SavedCall(
                _detached(result), generator_states() if dispatch.is_random(op) else []
            )
            self._calls[_form(op, args)].append(call)
            self._holders.update(dict.fromkeys(fresh, call))
        return result

    def replaying(self) -> dispatch.Handler:
        """What runs the operators of one later run."""
        due = {form: deque(calls) for form, calls in self._calls.items()}

        def run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            calls = due.get(_form(op, args)) if due else None
            if not calls or (call := calls.popleft()).result is None:
                return op(*args, **kwargs)
            set_generators(call.generators)
            return _detached(call.result)

        return run


def _strided(value: Any) -> list[Tensor]:
    return [x for x in dispatch.tensors_in(value) if x.layout == torch.strided]


def _form(op: Any, args: Sequence[Any]) -> object:
    return op, *((x.shape, x.stride(), x.dtype) for x in _strided(args))


def _detached(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_detached, result))
    return result.detach() if isinstance(result, Tensor) else result


def _rerun_in_backward(fn: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """`fn(*inputs)`. Its own graph is dropped, except under tensors that it stored elsewhere."""
    entries = [x.view_as(x) if is_tracked(x) else x for x in inputs]
    boundary = [layer.grad_fn for x in entries for layer in torch_compat.layers(x)]
    result = fn(*entries)
    outputs = [local_tensor(x) for x in pytree.leaves(result) if is_differentiable(x)]
    tracked = [i for i, y in enumerate(outputs) if is_tracked(y)]
    if not tracked:
        return result
    _check_closure([outputs[i] for i in tracked], boundary)

    def again(*xs: Tensor) -> list[Tensor]:
        found = [local_tensor(y) for y in pytree.leaves(fn(*xs)) if is_differentiable(y)]
        return [found[i] for i in tracked]

    call = _Rematerialized(again, [i for i, x in enumerate(inputs) if is_tracked(x)], len(inputs))
    attached = _Rerun.apply(call, *inputs, *(outputs[i].detach() for i in tracked))
    for i, y in zip(tracked, attached, strict=True):
        outputs[i] = y
    return pytree.replace(result, is_differentiable, lambda old: map(with_local, old, outputs))


def _check_closure(outputs: Sequence[Tensor], boundary: Sequence[Any]) -> None:
    layers = [layer for y in outputs for layer in torch_compat.layers(y) if layer.requires_grad]
    nodes = graph_nodes([layer.grad_fn for layer in layers], boundary)
    reaches_leaf = any(isinstance(node, torch_compat.AccumulateGrad) for node in nodes)
    if reaches_leaf or any(layer.is_leaf for layer in layers):
        raise FshardError(
            "The function given to remat closes over a tensor that is being differentiated, and "
            "under torch.func it would get no gradient. Pass it in as an argument."
        )


class _Rematerialized:
    """A function of `count` tensors, of which those at `tracked` need gradients."""

    def __init__(self, fn: Callable[..., list[Tensor]], tracked: list[int], count: int) -> None:
        self.fn, self.tracked, self.count = fn, tracked, count

    def pull(self, *tensors: Tensor) -> list[Tensor]:
        """The gradients, from the inputs followed by the cotangents."""
        inputs = list(tensors[: self.count])

        def at(*xs: Tensor) -> list[Tensor]:
            swaps = dict(zip(self.tracked, xs, strict=True))
            return self.fn(*(swaps.get(i, x) for i, x in enumerate(inputs)))

        with torch.enable_grad():
            _, vjp, *_ = torch.func.vjp(at, *(inputs[i] for i in self.tracked))
        return list(vjp(list(tensors[self.count :])))


class _Rerun(torch.autograd.Function):
    """Takes a call's inputs and its detached outputs, and joins them."""

    @staticmethod
    def forward(call: _Rematerialized, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.detach() for y in tensors[call.count :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1 : 1 + ctx.call.count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, [*ctx.saved_tensors, *cotangents]
        # torch.func.grad keeps the graph of backward too, so that must be dropped as well.
        recorded = torch.is_grad_enabled() and torch_compat.innermost_transform_is_grad()
        if recorded and not torch_compat.forward_mode():
            grads = _rerun_in_backward(call.pull, tensors)
        else:
            grads = call.pull(*tensors)
        found = dict(zip(call.tracked, grads, strict=True))
        return None, *(found.get(i) for i in range(len(tensors)))

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], call: _Rematerialized, *tensors: Tensor) -> Any:
        inner, outer = dims[1 : 1 + call.count], dims[1 + call.count :]
        if all(dim is None for dim in inner):
            return _Rerun.apply(call, *tensors), outer
        outputs = [
            y.expand(info.batch_size, *y.shape).clone() if dim is None else y.movedim(dim, 0)
            for y, dim in zip(tensors[call.count :], outer, strict=True)
        ]
        fn = torch.func.vmap(call.fn, in_dims=inner, randomness=info.randomness)
        batched = _Rematerialized(fn, call.tracked, call.count)
        return _Rerun.apply(batched, *tensors[: call.count], *outputs), (0,) * len(outputs)
