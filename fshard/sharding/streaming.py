"""Functions that can fetch offloaded shards themselves, a bucket at a time, as lazy `fsdp` can.

Without `jit`, `offload(f)` knows nothing of what `f` will use, and so must bring every shard to the
device first. If `f` is `Streaming`, it leaves that to `f`. A transform that only hands shards on,
such as `cast`, keeps the ability with `Streaming.under`.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fshard.utils.object_graph import named_after

Function = Callable[..., Any]


@dataclass(eq=False)
class Streaming:
    """Calling this calls `usual`. `streamed` gives the same results, and takes offloaded shards
    too, in any call for which `can_stream(args, kwargs)`."""

    usual: Function
    streamed: Function
    can_stream: Callable[[Any, Any], bool]

    def __post_init__(self) -> None:
        named_after(self.usual)(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.usual(*args, **kwargs)

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def under(self, transform: Callable[[Function], Function]) -> "Streaming":
        return Streaming(transform(self.usual), transform(self.streamed), self.can_stream)
