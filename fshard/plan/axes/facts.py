"""What is known of a value along one axis, and what must hold of it between the ranks."""

import enum
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fshard.plan.axes.dims import Split

Causes = frozenset[int | str]
"""A number is the place of an input, or one of `GENERATORS`. A text is something the code did."""
GENERATORS = {"cpu": -1, "cuda": -2}


class Trait(enum.StrEnum):
    """A result has the traits of its operands, up to the next collective over the axis."""

    DATA = "depends on an input"
    DRAWN = "depends on a random draw"
    COMBINED = "depends on a sum or a gather of what the blocks gave"
    MOVED = "depends on what another rank has sent, by ppermute or all_to_all"
    MEANT = "is not checked"
    SCALED = "has been multiplied or divided by the size of the axis"
    TERM = "is one rank's term of a sum, and has met nothing nonlinear"
    CONTRACTED = "comes from a partial sum that a product with a block gave"


class Claim(NamedTuple):
    """The ranks that have a claim with this `key` must have `causes` that are equal, or differ.

    A fault is wrong whatever other ranks have. With `given`, the claim is void unless those causes
    are equal. It is also void once the program does what `unless` names.
    """

    number: int
    key: str
    must: Literal["equal", "differ", "fault"]
    message: str
    causes: Causes = frozenset()
    given: Causes = frozenset()
    unless: str = ""


class Fact(NamedTuple):
    causes: Causes = frozenset()
    traits: frozenset[Trait] = frozenset()
    claims: frozenset[Claim] = frozenset()
    """Those that fall due if the ranks combine this value."""
    block: str = ""
    """A leaf from whose block it was made."""
    partial: str = ""
    """The line that worked along a split dim, and so saw only this rank's part."""
    split: Split | None = None
    is_weight: bool = False
    """Whether it is still that block, viewed or cast."""

    @property
    def is_noise(self) -> bool:
        return Trait.DRAWN in self.traits and Trait.DATA not in self.traits

    def adding(self, *traits: Trait, **changes: Any) -> "Fact":
        return self._replace(traits=self.traits.union(traits), **changes)

    def without(self, cure: str) -> "Fact":
        return self._replace(claims=frozenset(x for x in self.claims if x.unless != cure))


MEANT = Fact(traits=frozenset([Trait.MEANT, Trait.DATA]))


def join(facts: Sequence[Fact], *causes: int | str) -> Fact:
    """The fact of a value that is computed from others, as far as it holds for any operator."""
    traits = frozenset[Trait]().union(*[x.traits for x in facts])
    if Trait.MEANT in traits:
        return MEANT
    if Trait.MOVED in traits and any(x.split or x.partial for x in facts):
        return MEANT  # As in a ring of products, or experts that work on other ranks' tokens.
    # A pipeline's stages may have computed on anything before the first activations arrived.
    pending = [] if Trait.MOVED in traits else [x.claims for x in facts]
    return Fact(
        frozenset(causes).union(*[x.causes for x in facts]),
        traits,
        frozenset[Claim]().union(*pending),
        next((x.block for x in facts if x.block), ""),
        next((x.partial for x in facts if x.partial), ""),
    )
