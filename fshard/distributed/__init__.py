"""Processes and bytes. Nothing here is differentiable."""

from fshard.distributed.consistency import (
    agree,
    all_gather_json,
    all_or_none,
    digest,
    progress,
    report_failure,
)
from fshard.distributed.groups import process_group
