"""What torch's allocator really holds."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from fshard.sharding import pytree
from fshard.sharding.sharded import local_tensor


def peak(step, *arguments):
    """The result of a call, and the most bytes held during it, with those of its arguments."""
    leaves = [local_tensor(x) for x in pytree.leaves(arguments)]
    given = sum(x.nbytes for x in leaves)
    if leaves[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), step(*arguments)
        return result, given + torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = step(*arguments)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return result, given + max(itertools.accumulate(changes))
