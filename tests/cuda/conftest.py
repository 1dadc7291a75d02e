"""These tests run on torch's CUDA build over the null device, by `make test-cuda`."""

import pytest
import torch

from support.null_device import job


@pytest.fixture(scope="session")
def mesh():
    """Rank 0 of eight. NCCL's watchdog would crash at exit, if it still had work to poll."""
    yield job.rank_zero_of(8)
    torch.cuda.synchronize()
    torch.distributed.destroy_process_group()
