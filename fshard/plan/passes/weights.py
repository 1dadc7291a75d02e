"""Which values of a program are weights: the gathered ones, and what is cheaply made from those.

`utils/recomputable.py` gives the rule and its reasons.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Value, is_comm
from fshard.utils import recomputable
from fshard.utils.torch_compat import OpOverload


class Use(NamedTuple):
    at: int
    weight: Value
    """A gathered weight."""
    together: tuple[Value, ...]
    """All those behind the operand that is read, such as codes and their scales."""


class Weights(NamedTuple):
    recipes: dict[Value, Op]
    """How each gathered weight, and each value that can be made again from such, is made."""
    sources: dict[Value, tuple[Value, ...]]
    """The gathered weights behind each of those."""
    uses: list[Use]


def find_weights(program: Program, flow: Flow) -> Weights:
    """Where a program really uses its gathered weights.

    Making a value that can be rebuilt from another gather is no use of a weight: only computing
    with that value is.
    """
    found = Weights({}, {}, [])
    steps: dict[Value, int] = {}
    constants: set[Value] = set()
    for i, op in enumerate(program.ops):
        tensors = [v for v in op.reads if v.dtype is not None]
        weights = [v for v in tensors if v in found.sources]
        sources = tuple(dict.fromkeys(x for v in weights for x in found.sources[v]))
        count = sum(steps[v] for v in weights) + (1 if op.base is None else 0)
        is_pure = op.call is not None and not op.writes and not op.impure
        if is_comm(op, "all_gather") and not flow.is_written(op.reads[0], i):
            sources, count, repeats = op.outs[:1], 0, True
        elif op.base is not None:
            repeats = is_pure and op.base == 0 and tensors == weights == [op.reads[0]]
        else:
            repeats = is_pure and bool(weights) and _is_cheap(op, found.sources, constants)
            repeats = repeats and not any(flow.is_written(v, i) for v in tensors)
        in_bounds = count <= recomputable.MOST_STEPS and len(sources) <= recomputable.MOST_WEIGHTS
        stays = not any(map(flow.is_written, op.outs))
        if repeats and in_bounds and stays:
            found.recipes.update(dict.fromkeys(op.outs, op))
            found.sources.update(dict.fromkeys(op.outs, sources))
            steps.update(dict.fromkeys(op.outs, count))
            continue
        if is_pure and stays and all(v in constants or v in found.sources for v in tensors):
            constants.update(op.outs)
        found.uses.extend(_uses(i, [found.sources[v] for v in weights]))
    return found


def _is_cheap(op: Op, weights: Container[Value], constants: Container[Value]) -> bool:
    """Whether to repeat `op`. Its operands that are no weights are then saved in its place.

    `constants` do not depend on the step's inputs. An input may be a constant too, as a codebook
    is, but only its number of dims can tell it from a batch.
    """
    if not isinstance(op.target, OpOverload) or len(op.outs) != 1 or op.outs[0].dtype is None:
        return False
    tensors = [v for v in op.reads if v.dtype is not None]
    marks = [v in weights for v in tensors]
    dims = max(len(v.shape) for v in tensors if v in weights)
    of_codes = not any(v.dtype and v.dtype.is_floating_point for v in tensors if v in weights)
    input_dims = 1 if of_codes else min(1, dims - 1)
    others = (v for v in tensors if v not in weights)
    if any(len(v.shape) > (dims if v in constants else input_dims) for v in others):
        return False
    return recomputable.is_cheap(op.target, tensors, marks, lambda: op.outs[0].nbytes)


def _uses(at: int, operands: list[tuple[Value, ...]]) -> Iterator[Use]:
    # Whether torch fuses a bias into its product depends on the batch's strides. With the matrix
    # first, the order is the same either way.
    seen = set()
    for together in sorted(operands, key=lambda some: all(map(is_vector, some))):
        for weight in sorted(together, key=is_vector):
            if weight not in seen:
                seen.add(weight)
                yield Use(at, weight, together)


def is_vector(weight: Value) -> bool:
    return len(weight.shape) < 2
