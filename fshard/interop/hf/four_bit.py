"""A weight in bitsandbytes' 4-bit format, as leaves of a tree and as tensors of a file.

The format cuts a matrix into blocks of 64 numbers. It stores each block's largest magnitude, its
absmax, and for each number one of 16 codes. Double quantization stores the absmaxes in 8 bits, in
the same way. The layer `q_proj` then has these leaves:

    q_proj.weight        uint8 (n / 2, 1)    two codes in each byte
    q_proj.nf4_absmax    one for each block: int32, or with double quantization uint8
    q_proj.nested        only with that: int32, the offset, the 256 codes and the outer absmaxes

The catch is that `cast` would round any floating leaf. So the int32 leaves hold the bits of float32
numbers, and the codes are bytes whatever `bnb_4bit_quant_storage` says. Names and sizes tell all
that decoding needs, so a checkpoint of nf4 cannot be loaded as fp4, and an export takes no config.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fshard.checkpoint.atomic_io import damaged, parse_json
from fshard.checkpoint.materialize import Fill, copier
from fshard.checkpoint.safetensors_io import Stored
from fshard.interop.hf.compat import library
from fshard.utils.tensors import raw

KINDS = ("nf4", "fp4")
_BLOCKS = tuple(2**n for n in range(5, 13))
_NESTED_BLOCK = _NESTED_CODES = 256
_STATE = ".quant_state.bitsandbytes__"


def operators() -> Any:
    library("bitsandbytes", extra="quantize")
    return torch.ops.bitsandbytes


@dataclass(frozen=True)
class Encoding:
    """That of one matrix, whose `shape` has the outputs first."""

    shape: tuple[int, ...]
    kind: str
    nested: bool
    block: int = 64

    def outline(self) -> dict[str, Tensor]:
        """The leaves on the meta device, by their names within the layer."""
        count = math.prod(self.shape)
        blocks = math.ceil(count / self.block)
        forms: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "weight": ((math.ceil(count / 2), 1), torch.uint8),
            f"{self.kind}_absmax": ((blocks,), torch.uint8 if self.nested else torch.int32),
        }
        if self.nested:
            forms["nested"] = (1 + _NESTED_CODES + math.ceil(blocks / _NESTED_BLOCK),), torch.int32
        return {name: torch.empty(n, dtype=x, device="meta") for name, (n, x) in forms.items()}

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        codes, absmax = operators().quantize_4bit(weight, self.block, self.kind, torch.uint8)
        if not self.nested:
            return {"weight": codes, f"{self.kind}_absmax": absmax.view(torch.int32)}
        offset = _mean_in_one_thread(absmax)
        quantize = library("bitsandbytes.functional").quantize_blockwise
        absmax, outer = quantize(absmax - offset, blocksize=_NESTED_BLOCK)
        nested = torch.cat([offset[None], outer.code, outer.absmax]).view(torch.int32)
        return {"weight": codes, f"{self.kind}_absmax": absmax, "nested": nested}

    def decode(self, leaves: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """A function of weights alone, so backward runs it again and saves nothing."""
        ops, absmax = torch.ops.bitsandbytes, leaves[f"{self.kind}_absmax"]
        if self.nested:
            floats = leaves["nested"].view(torch.float32)
            offset, code, outer = floats.tensor_split([1, 1 + _NESTED_CODES])
            absmax = ops.dequantize_blockwise(absmax, outer, code, _NESTED_BLOCK, torch.float32)
            absmax = absmax + offset
        else:
            absmax = absmax.view(torch.float32)
        arguments = absmax, self.block, self.kind, self.shape, dtype
        weight: Tensor = ops.dequantize_4bit(leaves["weight"], *arguments)
        return weight


def _mean_in_one_thread(x: Tensor) -> Tensor:
    """Its last bit would otherwise follow the number of ranks, which share the host's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return x.mean()
    finally:
        torch.set_num_threads(threads)


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's layers have the inputs first. They are quantized as their transposes."""
    return isinstance(layer, library("transformers.pytorch_utils").Conv1D)


def matrix_shape(layer: Any) -> tuple[int, ...]:
    return tuple(layer.weight.shape[::-1] if is_transposed(layer) else layer.weight.shape)


# In a tree.


@dataclass(frozen=True)
class Encoded:
    """The weight of the plain layer at `path`, as a tree holds it in 4 bits."""

    path: str
    encoding: Encoding
    transposed: bool
    dtype: torch.dtype

    @property
    def leaves(self) -> list[str]:
        return [f"{self.path}.{name}" for name in self.encoding.outline()]

    def decode(self, full: Mapping[str, Tensor]) -> Tensor:
        operators()
        own = {name.rpartition(".")[2]: full[name] for name in self.leaves}
        weight = self.encoding.decode(own, self.dtype)
        return weight.T.contiguous() if self.transposed else weight


def encoded_weights(model: nn.Module, tree: Mapping[str, Any]) -> dict[str, Encoded]:
    """The weights of a plain `model` that `tree` has in 4 bits, by name."""
    found = {}
    for path, layer in model.named_modules():
        for kind in (kind for kind in KINDS if f"{path}.{kind}_absmax" in tree):
            nested = f"{path}.nested" in tree
            for encoding in (Encoding(matrix_shape(layer), kind, nested, n) for n in _BLOCKS):
                leaves = {f"{path}.{name}": x for name, x in encoding.outline().items()}
                if all(name in tree and _alike(tree[name], x) for name, x in leaves.items()):
                    dtype = layer.get_parameter("weight").dtype
                    found[f"{path}.weight"] = Encoded(path, encoding, is_transposed(layer), dtype)
    return found


def _alike(a: Any, b: Any) -> bool:
    return (tuple(a.shape), a.dtype) == (tuple(b.shape), b.dtype)


# In a file.


@dataclass(frozen=True)
class Packed(Stored):
    """A matrix that a file holds in 4 bits. It reads as floats, and `fills` gives its leaves."""

    encoding: Encoding
    fills: Mapping[str, Fill] = field(compare=False)
    transposed: bool = False

    def as_transposed(self) -> "Packed":
        return dataclasses.replace(self, shape=self.shape[::-1], transposed=True)

    def fill(self, out: Tensor, offsets: Sequence[int]) -> None:
        leaves = {n: torch.empty_like(x, device="cpu") for n, x in self.encoding.outline().items()}
        for name, x in leaves.items():
            self.fills[name](x, [0] * x.ndim)
        operators()
        weight = self.encoding.decode(leaves, self.dtype)
        copier(lambda: weight.T if self.transposed else weight)(out, offsets)


def with_packed(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors of some files, with one `Packed` for all the parts of each 4-bit weight."""
    found = dict(tensors)
    for state in [key for key in tensors if _STATE in key]:
        key = state.partition(_STATE)[0]
        try:
            found[key] = _packed(key, found.pop(state), found)
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            why = f"its 4-bit weight {key!r:.200} is incomplete or inconsistent ({error!r:.200})"
            raise damaged(tensors[state].path, why) from error
    return found


def _packed(key: str, stored: Stored, tensors: dict[str, Stored]) -> Packed:
    """Takes the weight's other parts out of `tensors`."""
    state = parse_json(stored.path, bytes(raw(stored.read())))
    shape, nested = tuple(map(int, state["shape"])), "nested_offset" in state
    encoding = Encoding(shape, state["quant_type"], nested, state["blocksize"])
    known = encoding.kind in KINDS and encoding.block in _BLOCKS and len(shape) == 2
    if not known or min(shape) < 1 or (nested and state["nested_blocksize"] != _NESTED_BLOCK):
        raise ValueError(state)
    outline, absmax = encoding.outline(), f"{encoding.kind}_absmax"
    tensors.pop(f"{key}.quant_map")  # The operators know it by the kind.
    fills: dict[str, Fill] = {
        "weight": _viewed(tensors[key], outline["weight"]).fill,
        absmax: _viewed(tensors.pop(f"{key}.absmax"), outline[absmax]).fill,
    }
    if nested:
        code, outer = (tensors.pop(f"{key}.nested_{name}") for name in ("quant_map", "absmax"))
        offset = torch.tensor([float(state["nested_offset"])], dtype=torch.float32, device="cpu")
        if (
            code.shape != (_NESTED_CODES,)
            or outer.shape != outline["nested"][1 + _NESTED_CODES :].shape
        ):
            raise ValueError(code.shape, outer.shape)
        fills["nested"] = copier(
            lambda: torch.cat([offset, code.read(), outer.read()]).view(torch.int32)
        )
    dtype = getattr(torch, state["dtype"])
    return Packed(tensors[key].path, tensors[key].offset, dtype, shape, encoding, fills)


def _viewed(x: Stored, like: Tensor) -> Stored:
    """The same bytes as another tensor. A wide `quant_storage` may have padded them."""
    if not 0 <= math.prod(x.shape) * x.dtype.itemsize - like.nbytes < x.dtype.itemsize:
        raise ValueError(x.shape, x.dtype)
    return dataclasses.replace(x, dtype=like.dtype, shape=tuple(like.shape))
