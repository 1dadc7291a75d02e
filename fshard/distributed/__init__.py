"""Processes and bytes. Nothing here is differentiable."""

from fshard.distributed.consistency import agree, all_gather_json, progress
from fshard.distributed.failure import all_or_none, job_wide, report_failure
from fshard.distributed.groups import process_group
from fshard.distributed.rounds import digest
