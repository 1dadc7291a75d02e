"""Different optimizers for different leaves."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from fshard.optim.base import Optimizer, OptimizerState, initial
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.utils.errors import FshardError, leaf, listing


def partition(optimizers: Mapping[str, Optimizer], label: Callable[[str, Any], str]) -> Optimizer:
    """Different optimizers for different leaves, like torch's parameter groups.

    Args:
        optimizers: Each under a name.
        label: `label(path, leaf)` returns one of those names.

    Returns:
        An optimizer. `moments["groups"][name]` holds the moments of each that has leaves, keyed by
        path.

    Example:
        >>> groups = {"decay": fshard.optim.adamw(), "none": fshard.optim.adamw(weight_decay=0)}
        >>> both = fshard.optim.partition(groups, lambda path, w: "decay" if w.ndim > 1 else "none")
    """
    named = isinstance(optimizers, Mapping) and callable(label)
    if not named or not all(isinstance(x, Optimizer) for x in optimizers.values()):
        raise FshardError(
            "partition takes a dict of optimizers, and a function that picks one for each leaf: "
            'partition({"decay": adamw(), "none": adamw(weight_decay=0)}, lambda path, x: ...).'
        )
    optimizers = dict(optimizers)

    def groups(params: Tree) -> dict[str, dict[str, Any]]:
        items = list(pytree.items(params))
        if twice := [path for path, n in Counter(path for path, _ in items).items() if n > 1]:
            raise FshardError(f'Two leaves have the path "{twice[0]}". Rename one of them.')
        found: dict[str, dict[str, Any]] = {}
        for path, x in items:
            name = label(path, x)
            if not isinstance(name, str) or name not in optimizers:
                raise FshardError(
                    f"The label of {leaf(path)} is {name!r}. "
                    f"Return one of {listing(map(repr, optimizers))}."
                )
            found.setdefault(name, {})[path] = x
        return found

    def init(params: Tree) -> OptimizerState:
        inner = {name: optimizers[name].init(group) for name, group in groups(params).items()}
        return {**initial(params, []), "groups": inner}

    def step(params: Tree, grads: Tree, moments: OptimizerState) -> tuple[Tree, OptimizerState]:
        structure, grouped = pytree.flatten(params)[1], groups(params)
        if not isinstance(moments, dict) or set(moments.get("groups", [None])) != set(grouped):
            raise FshardError(
                f"The third argument does not hold moments for the groups {listing(grouped)}. "
                "Pass moments from this optimizer's own init(params)."
            )
        paths = pytree.paths(structure)
        leaves = pytree.flatten_like(grads, structure, "grads", "params")
        flat = dict(zip(paths, leaves, strict=True))
        updated, inner = {}, {}
        for name, group in grouped.items():
            given = {path: flat[path] for path in group}
            group, inner[name] = optimizers[name].step(group, given, moments["groups"][name])
            updated.update(group)
        params = structure.unflatten([updated[path] for path in paths])
        return params, {"step": moments["step"] + 1, "groups": inner}

    return Optimizer(init, step)
