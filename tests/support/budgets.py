"""Steps under a memory budget."""

import dataclasses
import json

import fshard

from support.oracle import refused

BUCKET = 2**14
SCHEDULE = fshard.Schedule(bucket_bytes=BUCKET)


def within(f, memory, schedule=SCHEDULE, host_memory=None, **options):
    schedule = dataclasses.replace(schedule, memory=memory, host_memory=host_memory)
    return fshard.jit(f, schedule=schedule, **options)


def chosen(step, *args):
    return json.loads(step.plan(*args).to_json())["budget"]


def least(f, *args, **options):
    """The least budget that fits, as the error for none at all names it."""
    with refused("least that fits", "activations|arguments") as error:
        within(f, 0, **options).plan(*args)
    return error.value.least
