"""These tests run on torch's CUDA build over the null device, by `make test-cuda`."""

import pytest

from support.null_device import job


@pytest.fixture(scope="session")
def mesh():
    """Rank 0 of eight."""
    return job.rank_zero_of(8)
