"""The protocol that all optimizers follow, and what the elementwise ones share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fshard.core.context import is_differentiating
from fshard.distributed import host_memory
from fshard.optim import kernels, narrow_state
from fshard.sharding import pytree
from fshard.sharding.autograd import is_transformed
from fshard.sharding.gather import check_not_mixed, from_local, local_shards, zeros_like
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, check_alike, local_tensor, with_local
from fshard.transforms.grad import differentiable_leaves
from fshard.utils.errors import FshardError, leaf

LearningRate = float | Tensor | Callable[[Tensor], float | Tensor]
"""A learning rate, or a function from the number of steps taken so far to one."""
OptimizerState = dict[str, Any]

Update = Callable[[Tensor, Tensor, Sequence[Tensor], Any, Tensor], Sequence[Tensor] | None]
"""Takes a parameter, its gradient, its moments, the rate and this step's number, counted from 1."""


class Optimizer(NamedTuple):
    """An optimizer, as two pure functions. Make one of your own with `Optimizer(init, step)`.

    A `torch.optim` optimizer keeps its state inside itself, and changes the parameters in place.
    Here both are passed in and returned. So the state is a tree like any other, which can be saved,
    offloaded or donated, and a step can be put under `jit` or differentiated.

    That state is called `moments` throughout, though it may hold more than running averages. Most
    optimizers count their updates in its 0-d tensor `"step"`. `loss_scaled` keeps the moments of
    the optimizer that it wraps under `"inner"`, and needs that one to have a `"step"`.

    Args:
        init: `init(params)` gives the first moments: a dict of tensors, and of trees that are
            sharded like `params`.
        step: `step(params, grads, moments)` makes one update. It gives new params and moments,
            laid out as the old ones, and changes no argument.

    Example:
        >>> def sign_step(params, grads, moments):
        ...     params = fshard.tree.map(lambda p, g: p - 0.01 * g.sign(), params, grads)
        ...     return params, {"step": moments["step"] + 1}
        >>> sign_sgd = fshard.optim.Optimizer(lambda params: {"step": torch.zeros(())}, sign_step)
        >>> new_params, moments = sign_sgd.step(params, grads, sign_sgd.init(params))
    """

    init: Callable[[Tree], OptimizerState]
    step: Callable[[Tree, Tree, OptimizerState], tuple[Tree, OptimizerState]]


def elementwise(
    lr: LearningRate,
    names: Sequence[str],
    formula: Update,
    kernel: Update,
    state_dtype: torch.dtype | None = None,
) -> Optimizer:
    """An optimizer with the moments called `names`, that treats each element alone.

    `formula` returns the new parameter and moments, and serves when the step is differentiated.
    Otherwise `kernel` updates copies in place, which costs no copy where they were donated.
    """
    narrow_state.check_state_dtype(state_dtype)
    if state_dtype is not None:
        formula, kernel = narrow_state.wide_formula(formula), narrow_state.wide_kernel(kernel)

    def step(params: Tree, grads: Tree, moments: OptimizerState) -> tuple[Tree, OptimizerState]:
        rows, structure = aligned(params, grads, moments, names, state_dtype)
        rate, number = lr_at(lr, moments["step"]), moments["step"] + 1
        if is_differentiated(rate):
            updated = _differentiably(formula, rows, rate, number)
        else:
            updated = in_place(kernel, rows, rate, number)
        params, trees = as_trees(updated, structure, names)
        return params, {"step": number, **trees}

    return Optimizer(lambda params: initial(params, names, state_dtype), step)


def is_differentiated(rate: float | Tensor) -> bool:
    learned = isinstance(rate, Tensor) and rate.requires_grad and torch.is_grad_enabled()
    return is_transformed() or is_differentiating() or learned


def as_trees(
    rows: kernels.LeafRows, structure: pytree.Structure, names: Sequence[str]
) -> tuple[Tree, OptimizerState]:
    """The parameters and the named moments, from a row of them for each leaf."""
    trees = [structure.unflatten([row[i] for row in rows]) for i in range(1 + len(names))]
    return trees[0], dict(zip(names, trees[1:], strict=True))


def zero_moment(like: Tensor | Sharded, dtype: torch.dtype | None) -> Tensor | Sharded:
    if dtype is not None and like.dtype.is_complex != dtype.is_complex:
        raise FshardError(
            f"Cannot keep {dtype} moments for a {like.dtype} parameter. Leave out state_dtype, or "
            "give complex parameters another optimizer with optim.partition."
        )
    return zeros_like(like, dtype)


def initial(params: Tree, names: Sequence[str], dtype: torch.dtype | None = None) -> OptimizerState:
    leaves, structure = differentiable_leaves(params)
    check_not_mixed(list(pytree.items(params)), "An optimizer")
    # In float64, so that a schedule computed from it is as precise as one in Python.
    device = local_tensor(leaves[0]).device if leaves else None
    trees = {name: structure.unflatten(zero_moment(x, dtype) for x in leaves) for name in names}
    return {"step": torch.zeros((), dtype=torch.float64, device=device), **trees}


def wrong_moments() -> FshardError:
    return FshardError(
        "The third argument is not this optimizer's moments. "
        "Call step(params, grads, moments), with moments from its own init(params)."
    )


def aligned(
    params: Tree,
    grads: Tree,
    moments: OptimizerState,
    names: Sequence[str],
    state_dtype: torch.dtype | Literal["any"] | None = None,
) -> tuple[list[tuple[Any, ...]], pytree.Structure]:
    """Each parameter with its gradient and its moments, once they are known to match."""
    if not isinstance(moments, dict) or set(moments) != {"step", *names}:
        raise wrong_moments()
    leaves, structure = differentiable_leaves(params)
    paths = pytree.paths(structure)
    check_not_mixed(list(zip(paths, leaves, strict=True)), "An optimizer")
    trees = {"grads": grads, **{f'moments["{name}"]': moments[name] for name in names}}
    columns = [pytree.flatten_like(t, structure, name, "params") for name, t in trees.items()]
    rows = list(zip(leaves, *columns, strict=True))
    for path, (param, *others) in zip(paths, rows, strict=True):
        for name, other in zip(trees, others, strict=True):
            check_alike(path, param, other)
            own = None if name == "grads" else state_dtype
            if own != "any" and other.dtype != (own or param.dtype):
                wanted = f"state_dtype is {own}" if own else f"params has {param.dtype}"
                raise FshardError(
                    f"{name} has {other.dtype} for {leaf(path)}, and {wanted}. "
                    "Convert one with fshard.tree.map."
                )
    return rows, structure


def lr_at(lr: LearningRate, step: Tensor) -> float | Tensor:
    return lr(step) if callable(lr) else lr


def require(name: str, value: Any, *, below: float = float("inf")) -> None:
    """Raises unless a setting that is a number lies in `[0, below)`."""
    if callable(value) or isinstance(value, Tensor):
        return
    if not isinstance(value, int | float) or not 0 <= value < below:
        raise FshardError(f"{name} is {value!r}. Pass a number in [0, {below}).")


def _differentiably(
    formula: Update, rows: kernels.LeafRows, rate: Any, number: Tensor
) -> list[list[Any]]:
    parts = zip(*(local_shards(column) for column in zip(*rows, strict=True)), strict=True)
    updated = []
    for (param, _, *moments), (p, g, *ms) in zip(rows, parts, strict=True):
        results = zip(formula(p, g, ms, rate, number) or (), [param, *moments], strict=True)
        updated.append([laid_out_as(like, x.to(like.dtype)) for x, like in results])
    return updated


def laid_out_as(like: Tensor | Sharded, x: Tensor) -> Tensor | Sharded:
    return from_local(x, like) if isinstance(like, Sharded) else x


@torch.no_grad()
def in_place(kernel: Update, rows: kernels.LeafRows, rate: Any, number: Any) -> list[list[Any]]:
    """Each row's new parameter and moments, which `kernel` has written into copies of the old."""
    rates, numbers = kernels.on_each_device(rate), kernels.on_each_device(number)

    def update(given: Sequence[Any], row: Sequence[Any]) -> list[Any]:
        def writable(old: Any, x: Any) -> Any:
            layout = x.layout if isinstance(x, Sharded) else None
            return with_local(x, host_memory.duplicate(local_tensor(x), layout)) if x is old else x

        new = list(map(writable, _updated(given), _updated(row)))
        (param, *moments), grad = map(local_tensor, new), local_tensor(row[1])
        there = grad.to(param.device).contiguous()
        kernel(param, there, moments, rates(param.device), numbers(param.device))
        host_memory.release(grad, param, *moments)
        return new

    # The work is done where the moments are. All else goes there, and the parameter comes back.
    results: list[list[Any]] = []
    for batch in kernels.batches(rows):
        homes = list(map(_updated, batch))
        sites = [[home[-1]] * len(row) for home, row in zip(homes, batch, strict=True)]
        done = list(map(update, batch, kernels.colocated(batch, sites)))
        results += kernels.colocated(done, homes)
    return results


def _updated(row: Sequence[Any]) -> list[Any]:
    """A row without its gradient."""
    return [row[0], *row[2:]]
