"""Saving and restoring torch's default generators: the CPU's, and that of this rank's GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.utils import torch_compat


def default_generators() -> list[torch.Generator]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return generators


def generator_states() -> list[tuple[torch.Generator, Tensor]]:
    with torch_compat.no_transforms():
        return [(generator, generator.get_state()) for generator in default_generators()]


def set_generators(states: Sequence[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)
