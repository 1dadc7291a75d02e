"""Models that no rank ever holds in full: built without weights, then filled a tensor at a time."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fshard.checkpoint.materialize import copier, filled
from fshard.checkpoint.metadata import contents
from fshard.core.comm_op import FingerprintLike
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.agreement.rounds import digest
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.shard import Rule, agreed_layouts
from fshard.utils.errors import FshardError, leaf, listing

M = TypeVar("M", bound=nn.Module)
Initializer = Callable[[str, Tensor], Tensor | None]


def meta_module(make: Callable[[], M]) -> M:
    """Builds a module with its parameters on the meta device.

    Unlike under `torch.device("meta")`, its buffers get the values that its constructor computes.
    Ties are kept, and torch's generator is left as it was.

    Args:
        make: A function that builds the module.

    Returns:
        The module, ready for `from_module` and `init`.

    Example:
        >>> fshard.meta_module(lambda: torch.nn.Linear(4, 2)).weight.is_meta
        True
    """
    twins: Any = WeakIdKeyDictionary()
    thread = threading.get_ident()

    def hollow(module: nn.Module, name: str, x: nn.Parameter) -> nn.Parameter:
        if threading.get_ident() != thread or x.is_meta or nn.parameter.is_lazy(x):
            return x
        if x not in twins:
            twins[x] = nn.Parameter(torch.empty_like(x, device="meta"), x.requires_grad)
            vars(twins[x]).update(vars(x))
        twin: nn.Parameter = twins[x]
        return twin

    hook = nn.modules.module.register_module_parameter_registration_hook(hollow)  # type: ignore[arg-type]
    with hook, torch.random.fork_rng([]), torch.inference_mode(False):
        module = make()
    if not isinstance(module, nn.Module):
        raise FshardError(
            f"meta_module's function returned a {type(module).__name__}. Return an nn.Module."
        )
    lost = [name for name, x in module.named_buffers() if x.is_meta]
    for prefix, part in module.named_modules():
        own = (name for name, x in vars(part).items() if isinstance(x, Tensor) and x.is_meta)
        lost += [f"{prefix}.{name}".lstrip(".") for name in own]
    if lost:
        raise FshardError(
            f"The buffers {listing(lost)} have no values: they were computed from a parameter, or "
            "on the meta device. Compute them from the constructor's arguments, or in forward."
        )
    return module


def init(
    tree: Tree, mesh: Mesh, fn: Initializer, *, seed: int = 0, rule: Rule | None = None
) -> Tree:
    """Initialises sharded weights. Only one full tensor exists at a time.

    Args:
        tree: Gives the shapes and dtypes. Its tensors may be on the meta device.
        mesh, rule: As for `shard`.
        fn: `fn(path, tensor)` fills a full tensor on the CPU, or returns another in its place.
        seed: Torch's generator is seeded from this and the path, so the values depend on neither
            the mesh nor the other leaves.

    Returns:
        `tree`, with a `Sharded` for each tensor.

    Example:
        >>> weights = fshard.init([torch.empty(8, device="meta")], mesh, lambda _, w: w.normal_())
    """
    leaves, structure = pytree.flatten(tree, pytree.register_dataclass)
    named = list(zip(pytree.paths(structure), leaves, strict=True))
    layouts = agreed_layouts(named, mesh, rule, values=False)
    agree(mesh, [("the seed", repr(seed))], "Pass init the same seed on every rank.")
    sums: list[FingerprintLike] = []

    def full(path: str, like: Tensor) -> Tensor:
        with seeded_by_path(seed, path), torch.no_grad():
            x = _initial(fn, path, like)
        if mesh.world.size > 1:
            sums.append(contents(path, x))
        return x

    with all_or_none(mesh, "init"):
        made = [
            x if at is None else filled(x, at, copier(functools.partial(full, path, x)))
            for (path, x), at in zip(named, layouts, strict=True)
        ]
    agree(mesh, sums, "Make init's function draw only from torch's generator, whatever the rank.")
    return structure.unflatten(made)


@contextlib.contextmanager
def seeded_by_path(seed: int, path: str | None = None) -> Iterator[None]:
    """Seeds the CPU's generator, differently for each path, and restores it afterwards."""
    if type(seed) is not int:
        raise FshardError(f"The seed is {seed!r}. Pass an int.")
    if path is not None:
        seed = int.from_bytes(digest([(path, str(seed))])[:8])
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def unset(like: Tensor) -> Tensor:
    """A tensor in which `is_unset` sees any element that has not been written."""
    inexact = like.is_floating_point() or like.is_complex()
    return torch.full(like.shape, torch.nan if inexact else 0, dtype=like.dtype, device="cpu")


def is_unset(x: Tensor) -> bool:
    return bool(x.isnan().any())


def _initial(fn: Initializer, path: str, like: Tensor) -> Tensor:
    blank = unset(like)
    made = fn(path, blank)
    x = blank if made is None else made
    if not isinstance(x, Tensor) or x.shape != like.shape or x.is_meta:
        raise FshardError(
            f"init's function returned {x!r:.80} for {leaf(path)}. "
            f"Fill the tensor in place, or return one of shape {tuple(like.shape)}."
        )
    if is_unset(x):
        raise FshardError(
            f"init's function left {leaf(path)} without values, or with NaN. Fill all of it."
        )
    return x
