"""What each operator, collective and result asks of its operands along one axis."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fshard.core.layout import Layout
from fshard.plan.axes import dims
from fshard.plan.axes.facts import Claim, Fact, Trait
from fshard.plan.ir.graph import Op, Value
from fshard.plan.passes.tiling.rules import RESHAPES, SUMS, is_pointwise, kind
from fshard.utils.errors import leaf

COPIES = RESHAPES | {"t", "transpose", "permute", "expand", "clone", "_to_copy", "copy"}
_SUMS_OF_TERMS = {"add", "sub", "rsub"}
_LINEAR = COPIES | _SUMS_OF_TERMS | {"mul", "div", "neg", "where", "masked_fill", "nan_to_num"}
_STATISTIC = re.compile("sum|mean|softmax|norm|^var|^std")
_NONLINEAR = re.compile(
    "softmax|norm|logsumexp|attention|^(a?max|a?min|var|std|sort|topk|glu)|(mse|l1|huber)_loss"
)
_LOOKUPS = {"embedding", "gather", "index", "index_select", "_grouped_mm"}
_WHILE_LINEAR = {Trait.SCALED, Trait.TERM}
_SCALING, _SUMMING = "a factor of the size of the axis", "a sum over the split dim"
_RESCALING = "a correction by another statistic of this rank's part"

_MESSAGES = {
    "operand": "what meets this rank's block of {block} must be equal along {axis}",
    "mask": "a draw on a value that the ranks along {axis} share must be equal on them",
    "replica": "{leaf} is replicated along {axis}, so its new value must be equal there",
    "same draws": (
        "the ranks along {axis} make the same draw on different blocks. Wrap it in fshard.seeded, "
        "and add {mesh}.rank to the key."
    ),
    "term": (
        "this adds a whole value to a partial sum over {axis}, made at {partial}, so that each "
        "rank counts it. Call fshard.psum on the partial sum first."
    ),
    "nonlinear": (
        "{name} is applied to a partial sum over {axis}, made at {partial}. Call fshard.psum on "
        "that first."
    ),
    "incomplete": (
        "a block of {block} meets a value for which {partial} took only this rank's part of a dim "
        "that is split over {axis}. Complete that sum or statistic with fshard.psum."
    ),
    "softmax": (
        "this softmax covers only this rank's part of a dim that is split over {axis}. Join the "
        "parts with fshard.all_gather first, or take the fshard.psum of the exponentials."
    ),
    "mean": "this averages a partial sum over {axis}, made at {partial}. Use fshard.psum.",
    "split": (
        "this adds up the different parts of a dim that is split over {axis}. Call fshard.psum "
        "after the product that sums over that dim, or join the parts with fshard.all_gather."
    ),
    "twice": (
        "this sums a value that is already complete and equal along {axis}, which multiplies it "
        "by the number of ranks. Remove this fshard.psum."
    ),
    "wide": (
        "this sums a partial sum over {axis} along other axes too, whose ranks have other batches. "
        "Pass fshard.psum only {mesh}."
    ),
    "partial loss": (
        "a partial sum over {axis}, made at {partial}, reaches the loss. Call fshard.psum on it."
    ),
    "own loss": (
        "the loss is made from this rank's own block of {block}, so it would be averaged over "
        "{axis}. Combine the blocks' results first. In a pipeline, return the fshard.psum of the "
        "last stage's loss and the others' zeros."
    ),
    "partial result": (
        "a result holds only this rank's part of a sum over {axis}, made at {partial}. Return its "
        "fshard.psum, or its fshard.pmean if it is a gradient."
    ),
    "one side": (
        "{name} calls a collective over {axis} only in {side}, as Megatron's f and g do, and so "
        "would scale gradients by the number of ranks. Drop f, and use plain fshard.psum for g: "
        "its backward is psum too."
    ),
}


class Rules:
    """Makes the claims of one recording. `batches` are the inputs that may hold a batch."""

    def __init__(self, axis: str, size: int, batches: frozenset[int]) -> None:
        self._axis, self._size, self._batches = axis, size, batches
        self._numbers, self._counts = itertools.count(), Counter[str]()

    def claim(self, must: Any, why: str, line: str, about: Fact, **details: Any) -> Claim:
        """Ranks run different code, so they match their claims by line, and by count within it."""
        options = {k: details.pop(k) for k in ("causes", "given", "unless") if k in details}
        what = f"{why} {details.get('leaf', '')} {os.path.basename(line)}"
        self._counts[what] += 1
        words = {"axis": f'"{self._axis}"', "mesh": f'mesh["{self._axis}"]'}
        words |= {"block": about.block, "partial": about.partial, **details}
        message = f"{line}: {_MESSAGES[why].format(**words)}"
        return Claim(next(self._numbers), f"{what} {self._counts[what]}", must, message, **options)

    def operator(self, op: Op, ins: Sequence[Fact], made: Fact) -> list[Fact]:
        """The facts of the results of an operator that reads what a block gave."""
        name, places = kind(op).removesuffix("_"), [i for i, x in enumerate(ins) if x.split]
        at = max(places, key=lambda i: ins[i].is_weight, default=None)
        course = None
        if at is not None and (split := ins[at].split) and (ins[at].is_weight or not op.backward):
            course = dims.follow(op, at, split, is_weight=ins[at].is_weight)
        claims = [] if op.backward else list(self._of_operands(op, name, ins, made, course))
        made = made._replace(claims=made.claims.union(claims))
        if course and course.crosses and name in dims.PRODUCTS:
            # Two activations may be the queries and keys of a rank's only head.
            if sum(bool(ins[i].block) and not ins[i].is_weight for i in course.spanning) < 2:
                made = made._replace(partial=op.line)
                made = made if op.backward else made.adding(Trait.CONTRACTED, Trait.TERM)
        elif name == "embedding" and ins[0].split and ins[0].split.dim == 0:
            # A lookup in a block of rows is a product with one-hot vectors.
            made = made.adding(Trait.CONTRACTED, Trait.TERM, partial=made.partial or op.line)
        elif course and course.crosses and _STATISTIC.search(name):
            made = made._replace(partial=made.partial or op.line)
            made = made.adding(Trait.TERM) if name == "sum" else made
        if not op.backward and (addition := self._of_terms(op, name, ins, made)):
            made = made._replace(claims=made.claims | {addition})
        is_weight = bool(ins and ins[0].is_weight) and (name in COPIES or op.base == 0)
        splits = course.results if course else [None] * len(op.outs)
        return [made._replace(split=split, is_weight=is_weight) for split in splits]

    def cured(self, op: Op, ins: Sequence[Fact], made: Fact) -> Fact:
        """A factor of the axis's size turns a mean into a sum, or a term into each rank's share.
        A sum over the split dim may follow its psum, and a part's softmax may be rescaled by that
        part's normalizer. After a nonlinear operator all of these come late."""
        name, factors = kind(op).removesuffix("_"), (self._size, 1 / self._size)
        if any(x.partial and x == x.without(_RESCALING) for x in ins):
            made = made.without(_RESCALING)
        if name in ("mul", "div") and op.call and op.call.args[1] in factors:
            return made.without(_SCALING).adding(Trait.SCALED)
        if name in SUMS:
            return made.without(_SUMMING)
        curable = any(x.unless for x in made.claims) or made.traits & _WHILE_LINEAR
        if curable and _is_nonlinear(op, name):
            final = frozenset(x._replace(unless="") for x in made.claims)
            return made._replace(claims=final, traits=made.traits - _WHILE_LINEAR)
        return made

    def _of_operands(
        self, op: Op, name: str, ins: Sequence[Fact], made: Fact, course: dims.Course | None
    ) -> Iterator[Claim]:
        weight = next((x for x in ins if x.is_weight), None)
        is_product = name in dims.PRODUCTS
        partials = [x for x in ins if Trait.CONTRACTED in x.traits]
        factors = name == "mul" or (is_product and len(ins) == 2)
        if partials and (
            _is_nonlinear(op, name)
            or (factors and len(partials) > 1)
            or (name == "div" and any(x in partials for x in ins[1:]))
        ):
            yield self.claim("fault", "nonlinear", op.line, partials[0], name=name)
        if course and course.crosses and "softmax" in name:
            yield self.claim("fault", "softmax", op.line, made, unless=_RESCALING)
        if is_product and weight and weight.split and any(x.partial for x in ins[-2:]):
            yield self.claim("fault", "incomplete", op.line, made, block=weight.block)
        if course and not (course.crosses and not is_product):
            shared = [x for i, x in enumerate(ins) if i not in course.spanning]
        elif name in _LOOKUPS or is_product:
            shared = list(ins) if weight or any(x.split for x in ins) else []
        else:
            shared = list(ins) if partials and name not in _SUMS_OF_TERMS else []
        about = weight or made
        for x in (x for x in shared if not x.block):
            # Elsewhere an operand may well depend on the rank, as ids into a block of words do.
            exact = is_product and course and weight and not course.crosses
            causes = x.causes if exact or x.is_noise else x.causes & self._batches
            if causes:
                yield self.claim(
                    "equal", "operand", op.line, about, causes=causes, leaf=about.block
                )

    def _of_terms(self, op: Op, name: str, ins: Sequence[Fact], made: Fact) -> Claim | None:
        """A bias or a residual that is added before the psum."""
        if Trait.TERM not in made.traits or Trait.SCALED in made.traits:
            return None
        places = {"addmm": [0], "baddbmm": [0], "addmv": [0], "convolution": [2]}.get(name, [])
        for i in range(len(ins)) if name in _SUMS_OF_TERMS else places:
            is_whole = i < len(ins) and not ins[i].block and Trait.DATA in ins[i].traits
            if is_whole and op.reads[i].shape:
                return self.claim("differ", "term", op.line, made, causes=ins[i].causes)
        return None

    def draw(self, op: Op, x: Fact, value: Value, noise: Fact, shape: Sequence[int]) -> list[Claim]:
        """For a value that meets `noise` of some `shape`."""
        if x.block and not x.partial:
            spans = tuple(shape) == value.shape
            if x.split and len(shape) >= len(value.shape) - x.split.dim:
                spans = shape[x.split.dim - len(value.shape)] > 1
            if spans:
                return [self.claim("differ", "same draws", op.line, x, causes=noise.causes)]
        elif Trait.CONTRACTED in x.traits:
            return [self.claim("equal", "mask", op.line, x, causes=noise.causes)]
        elif Trait.COMBINED in x.traits and not x.block:
            return [self.claim("equal", "mask", op.line, x, causes=noise.causes, given=x.causes)]
        return []

    def reduction(self, op: Op, x: Fact, value: Value, *, too_wide: bool) -> Iterator[Claim]:
        """For the operand of a sum, a mean or a maximum over the axis."""
        comm, contracted = op.comm, Trait.CONTRACTED in x.traits
        unscaled, has_rows = Trait.SCALED not in x.traits, len(value.shape) > 1
        # A total and a count may be summed over all ranks, since their quotient is right.
        is_complete = Trait.COMBINED in x.traits and not x.block and comm.mesh.size == self._size
        if comm.maximum:
            if contracted:
                yield self.claim("fault", "nonlinear", op.line, x, name="pmax")
        elif contracted and comm.mean and unscaled:
            yield self.claim("fault", "mean", op.line, x, unless=_SCALING)
        elif contracted and too_wide and has_rows:
            yield self.claim("fault", "wide", op.line, x)
        elif x.split and not x.partial:
            yield self.claim("fault", "split", op.line, x, unless=_SUMMING)
        elif is_complete and unscaled and has_rows and not comm.mean:
            yield self.claim("differ", "twice", op.line, x, causes=x.causes, unless=_SCALING)

    def loss(self, line: str, x: Fact) -> Iterator[Claim]:
        yield from x.claims
        if x.block:
            yield self.claim("fault", "partial loss" if x.partial else "own loss", line, x)

    def result(self, line: str, x: Fact, layout: Layout | None) -> Iterator[Claim]:
        if not x.block:
            yield from x.claims
        if layout is None or self._axis not in layout.mesh.names:
            if x.partial:
                yield self.claim("fault", "partial result", line, x)
        elif self._axis in layout.replicas.names and not x.traits & {Trait.MEANT, Trait.MOVED}:
            yield self.claim("equal", "replica", line, x, causes=x.causes, leaf=leaf(layout.path))


def _is_nonlinear(op: Op, name: str) -> bool:
    """An operator that we do not know counts as linear. So does a test for NaNs or zeros."""
    if not any(v.dtype and v.dtype.is_floating_point for v in op.outs):
        return name in ("gt", "ge", "lt", "le")
    return bool(_NONLINEAR.search(name)) or (is_pointwise(op) and name not in _LINEAR)
