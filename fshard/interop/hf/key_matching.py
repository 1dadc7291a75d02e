"""Finding values for every tensor of a Hugging Face model, or saying which have none."""

import copy
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fshard.checkpoint.materialize import Fill, copier
from fshard.checkpoint.safetensors_io import Stored
from fshard.interop.hf import compat, hub
from fshard.interop.hf.conversion import WeightSource, sources
from fshard.interop.nn.meta_init import is_unset, seeded_by_path, unset
from fshard.utils.errors import FshardError, differences, listing, warn

_STALE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
"""Tables that older releases of transformers saved, and that models now compute."""


def match_tensors(
    model: Any, tensors: Mapping[str, Stored], new: set[str], seed: int, *, may_grow: bool
) -> tuple[dict[str, Fill], set[str]]:
    """How to fill each parameter and each buffer that the files hold, and which have new tokens.

    Weights that the model ties but the files hold with different values are untied, as transformers
    does. The tensors in `new` are initialised.
    """
    found, unused = sources(model, tensors)
    for names in hub.aliases(model).values():
        first, *others = [name for name in names if name in found] or names[:1]
        hub.untie(model, [name for name in others if not _equal(found[first], found[name])])
    state, larger = model.state_dict(), _grown(model, found) if may_grow else {}
    every: dict[str, WeightSource | GrownVocabulary] = {**found, **larger}
    # Initialising swaps tensors in, and comes after adapters have been added to `model`.
    optional_keys = compat.of(model, "optional_keys") or ()
    bare = copy.deepcopy(model) if new or optional_keys else None
    weights = dict(model.named_parameters())
    fills: dict[str, Fill] = {}
    unfilled: dict[str, WeightSource | GrownVocabulary | None] = {}
    for name, names in hub.aliases(model).items():
        source = next((every[other] for other in names if other in every), None)
        optional = _matches(name, optional_keys)
        if name in new or (source is None and optional):
            if name in weights:  # A buffer has its constructor's value.
                fills[name] = copier(functools.partial(_initial, bare, name, seed))
        elif source is None:
            if name in weights or state[name].is_floating_point():  # Not a counter or an index.
                unfilled[name] = None
        elif source.shape != state[name].shape:
            unfilled[name] = source
        else:
            fills[name] = source.fill
    ignored = (*_STALE, *(compat.of(model, "ignorable_keys") or ()))
    unused = [key for key in unused if not _matches(key, ignored)]
    files, cls = model.config.name_or_path, type(model).__name__
    if unfilled:
        wanted = {name: tuple(state[name].shape) for name in unfilled}
        held = {name: x.shape for name, x in unfilled.items() if x is not None} | dict.fromkeys(
            unused
        )
        raise FshardError(
            f"{files} does not fit {cls}. It {differences(wanted, held)}. Pass the model_class and "
            'config that it was saved from, or name new submodules, as in fresh=["classifier"].'
        )
    if unused:
        warn(f"The files of {files} hold {listing(unused)}, which {cls} does not use.")
    return fills, {name for name, names in hub.aliases(model).items() if larger.keys() & names}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def inside(model: nn.Module, prefixes: Iterable[str]) -> set[str]:
    """The names of the tensors in these submodules."""
    names, found = hub.aliases(model), set()
    for prefix in prefixes:
        some = {name for name in names if f"{name}.".startswith(f"{prefix}.")}
        if not some:
            children = listing((name for name, _ in model.named_children()), 20)
            raise FshardError(
                f'fresh lists "{prefix}", under which the model has no weight of its own. '
                f"Name submodules, starting from {children}."
            )
        found |= some
    return found


def _equal(a: WeightSource, b: WeightSource) -> bool:
    if a.shape != b.shape:
        return False
    # A slab at a time, where the tensors are not computed.
    rows = a.shape[0] if a.shape else 1
    step = max(rows // 16 if isinstance(a, Stored) and isinstance(b, Stored) else rows, 1)
    for start in range(0, rows, step):
        shape = (min(step, rows - start), *a.shape[1:])[: len(a.shape)]
        slabs = [torch.empty(shape, dtype=torch.promote_types(a.dtype, b.dtype)) for _ in (a, b)]
        for source, slab in zip((a, b), slabs, strict=True):
            source.fill(slab, (start, *[0] * len(shape))[: len(shape)])
        if not torch.equal(*slabs):
            return False
    return True


def _initial(model: Any, name: str, seed: int) -> Tensor:
    """The value that the model's own scheme gives a parameter."""
    path = name.split(".")
    chain = [model.get_submodule(".".join(path[:n])) for n in range(len(path))]
    base = compat.library("transformers").PreTrainedModel
    like, owner = model.get_parameter(name), chain[-1]
    value = nn.Parameter(unset(like), requires_grad=False)
    setattr(owner, path[-1], value)
    try:
        # As in transformers, a module's scheme runs after its children's, and may override them.
        with seeded_by_path(seed, name), torch.no_grad():
            for depth in range(len(chain), 0, -1):
                scheme = next(m for m in reversed(chain[:depth]) if isinstance(m, base))
                compat.of(scheme, "init_weights")(chain[depth - 1])
    finally:
        setattr(owner, path[-1], like)
    if is_unset(value):
        raise FshardError(
            f"{type(model).__name__} has no scheme to initialise {name}. "
            "Load the model once with transformers and call save_pretrained."
        )
    return value


# For a config whose vocabulary is larger than that of the files. Old tokens keep their rows.


_SLAB = 2**20
"""How many elements are read at a time."""


@dataclass(frozen=True)
class GrownVocabulary:
    """`source`, lengthened along `dim` by its mean, as `resize_token_embeddings` does.

    A new token's logit is then the mean of the old ones, so it takes little probability from them.
    """

    source: WeightSource
    dim: int
    shape: tuple[int, ...]

    def fill(self, out: Tensor, offsets: Sequence[int]) -> None:
        length = out.shape[self.dim]
        kept = min(max(self.source.shape[self.dim] - offsets[self.dim], 0), length)
        old, new = out.split([kept, length - kept], self.dim)
        if old.numel():
            self.source.fill(old, offsets)
        if new.numel():
            mean = self._mean()
            for dim in set(range(out.ndim)) - {self.dim}:
                mean = mean.narrow(dim, offsets[dim], out.shape[dim])
            new.copy_(mean)

    def _mean(self) -> Tensor:
        """Summed in an order that does not depend on the mesh."""
        shape, offsets = list(self.source.shape), [0] * len(self.shape)
        count, total = shape[self.dim], torch.zeros((), dtype=torch.float64, device="cpu")
        step = max(_SLAB * count // torch.Size(shape).numel(), 1)
        for start in range(0, count, step):
            shape[self.dim], offsets[self.dim] = min(step, count - start), start
            self.source.fill(slab := total.new_empty(shape), offsets)
            total = total + slab.sum(self.dim, keepdim=True)
        return total / count


def _grown(model: Any, found: Mapping[str, WeightSource]) -> dict[str, GrownVocabulary]:
    """The tensors in `found` that fit `model` but for its larger vocabulary."""
    state = model.state_dict(keep_vars=True)
    if all(x.shape == state[name].shape for name, x in found.items()):
        return {}
    try:
        table = model.get_input_embeddings().weight
    except (NotImplementedError, AttributeError):
        return {}
    names = next((some for some in hub.aliases(model).values() if state[some[0]] is table), [])
    old = next((found[name].shape[0] for name in names if name in found), len(table))
    made = {}
    for name, source in found.items() if old < len(table) else ():
        shape = tuple(state[name].shape)
        for dim in (dim for dim, n in enumerate(shape) if n == len(table)):
            if source.shape == (*shape[:dim], old, *shape[dim + 1 :]):
                made[name] = GrownVocabulary(source, dim, shape)
    return made
