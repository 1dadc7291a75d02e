"""Between the tensors in a Hugging Face file and those of the model in memory.

They differ by renames, prefixes and fusions. The rules are transformers' own: here they are only
applied lazily, to one group of tensors at a time.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.checkpoint.materialize import copier
from fshard.checkpoint.safetensors_io import Stored
from fshard.interop.hf import compat
from fshard.interop.hf.four_bit import Packed, is_transposed
from fshard.utils.errors import FshardError, listing
from fshard.utils.tensors import meta_like


@dataclass(frozen=True)
class _Group:
    """Tensors of a file that one converter turns into some of the model's, `first` among them."""

    model: Any
    converter: Any
    first: str
    members: list[tuple[str, str, Stored]]
    """Each one's key, the pattern that it matched, and its place."""

    def convert(self, *, values: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, x in self.members:
            converter.add_tensor(self.first, key, pattern, x.read if values else meta_like(x))
        try:
            made = converter.convert(self.first, model=self.model, config=self.model.config)
        except Exception as error:
            if isinstance(error, FshardError):
                raise
            raise FshardError(
                f"transformers cannot make {self.first} of "
                f"{listing(key for key, _, _ in self.members)}: {error}. "
                "Check that the weights are complete and belong to this config."
            ) from error
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    @functools.cached_property
    def experts(self) -> list["_Group"]:
        """A group for each expert, if the converter only stacks them and joins later dims."""
        steps = [(type(x).__name__, getattr(x, "dim", None)) for x in self.converter.operations]
        later = all(name == "Concatenate" and (dim or 0) > 0 for name, dim in steps[1:])
        if steps[0] != ("MergeModulelist", 0) or not later:
            return []
        patterns = dict.fromkeys(pattern for _, pattern, _ in self.members)
        lists = [[member for member in self.members if member[1] == p] for p in patterns]
        return [dataclasses.replace(self, members=[*one]) for one in zip(*lists, strict=True)]


@dataclass(frozen=True)
class Converted:
    """A tensor of the model that is computed from some in the file, each of which is read whole."""

    group: _Group
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def fill(self, out: Tensor, offsets: Sequence[int]) -> None:
        if not out.numel():
            return
        if len(experts := self.group.experts) != self.shape[0]:
            return copier(functools.partial(self._made_by, self.group))(out, offsets)
        for row, expert in zip(out.split(1), experts[offsets[0] :], strict=False):
            copier(functools.partial(self._made_by, expert))(row, [0, *offsets[1:]])

    def _made_by(self, group: _Group) -> Tensor:
        return group.convert(values=True)[self.name]


WeightSource = Stored | Converted


def _rules(model: Any, *, legacy: bool) -> tuple[list[Any], list[Any]]:
    rules = compat.conversion_rules(model, add_legacy=legacy)
    renamings = [rule for rule in rules if isinstance(rule, compat.Renaming)]
    return renamings, [rule for rule in rules if isinstance(rule, compat.Converter)]


def sources(model: Any, tensors: Mapping[str, Stored]) -> tuple[dict[str, WeightSource], list[str]]:
    """Where the model's tensors come from, by their names in it, and the keys that it ignores."""
    renamings, converters = _rules(model, legacy=True)
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, WeightSource] = {}
    groups: dict[str, _Group] = {}
    unused = []
    for key in sorted(tensors, key=compat.natural_order):  # Expert 2 comes before expert 10.
        name, pattern = compat.rename_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state or (pattern is None and name in found):
            unused.append(key)
        elif pattern is None:
            found[name] = _oriented(tensors[key], model, name)
        else:
            group = groups.setdefault(name, _Group(model, by_pattern[pattern], name, []))
            group.members.append((key, pattern, tensors[key]))
    for group in groups.values():
        for name, x in group.convert(values=False).items():
            found[name] = Converted(group, name, x.dtype, tuple(x.shape))
    return found, unused


def _oriented(x: Stored, model: Any, name: str) -> Stored:
    if isinstance(x, Packed) and is_transposed(model.get_submodule(name.rpartition(".")[0])):
        return x.as_transposed()
    return x


def file_groups(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The model's tensors, grouped so that `to_file` can take one group at a time."""
    converters = [rule.reverse_transform() for rule in reversed(_rules(model, legacy=False)[1])]
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(compat.rename_key(name, [], converters)[0], []).append(name)
    return list(groups.values())


def to_file(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors of the model, as `save_pretrained` would write them."""
    return dict(compat.revert_conversion(model, tensors))
