import pytest

from support.pool import run


def fail_on_one_rank(mesh):
    assert mesh.rank != 1, "the expected failure"


def test_a_failure_on_any_rank_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1.*the expected failure"):
        run(2, fail_on_one_rank)


def place(mesh):
    return mesh.rank, mesh["replicate"].rank, mesh["shard"].rank


def test_ranks_fill_the_mesh():
    assert run("2x2", place) == [(0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 1)]
