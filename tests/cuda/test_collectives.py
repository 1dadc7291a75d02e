"""What collectives ask of the device, and of NCCL."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

import fshard
from fshard.core.comm_op import CommOp
from fshard.core.layout import make_layout
from fshard.distributed import transport

from support.null_device import log
from support.null_device.traffic import Traffic

MIB = 2**20
LARGE, SMALL = [(4096, 1024), (4099, 1024), (1024, 4096)], [(1024,), (1021, 64)] * 4


def bucket(kind, mesh, shapes, dtype):
    layouts = tuple(make_layout(mesh, "", shape, {"shard": 0}) for shape in shapes)
    return CommOp(kind, mesh, layouts, dtype, kind == "reduce_scatter")


def test_gradients_are_cast_and_packed_in_one_pass_and_then_left_alone(mesh):
    grads = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in LARGE + SMALL]
    comm = bucket("reduce_scatter", mesh, LARGE + SMALL, torch.float32)
    transport.start(comm, grads).wait()
    with Traffic() as traffic, log.logged() as before:
        work = transport.start(comm, grads)
    with log.logged() as after:
        means = work.wait()
    assert after == [] and before.names("launch").count("nccl") == 1
    assert traffic.by_kernel.total() < 1.01 * (2 + 4) * sum(x.numel() for x in grads)
    assert [x.shape for x in means] == [blank.shape for blank in comm.results(grads)]


def test_16_bit_reductions_send_16_bits_and_hold_what_the_plan_says(mesh):
    xs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in LARGE + SMALL]
    scatter = bucket("reduce_scatter", mesh, LARGE + SMALL, torch.bfloat16)
    for comm, halves in ((scatter, 1), (dataclasses.replace(scatter, kind="all_reduce"), 2)):
        transport.start(comm, xs).wait()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with log.logged() as calls:
            planned = sum(x.nbytes for x in transport.start(comm, xs).wait())
        planned += transport.scratch_bytes(comm, xs)
        assert not calls.names("wait")
        assert 0 < calls.nbytes("nccl") < 1.01 * halves * sum(x.nbytes for x in xs)
        assert torch.cuda.max_memory_allocated() - before < 1.05 * planned


def test_large_weights_are_gathered_where_they_will_lie(mesh):
    comm = bucket("all_gather", mesh, LARGE, torch.bfloat16)
    shards = [torch.empty(at.local_tail, device="cuda") for at in comm.layouts]
    transport.start(comm, shards).wait()
    with log.logged() as before:
        work = transport.start(comm, shards)
    with log.logged() as after:
        fulls = work.wait()
    assert after == [] and len(before.names("launch")) == 2
    assert [x.shape for x in fulls] == LARGE


@pytest.mark.parametrize(
    "dtype",
    "bool uint8 int16 uint16 int64 float8_e4m3fn float16 bfloat16 float64 complex64".split(),  # noqa: SIM905
)
def test_cudas_kernels_take_a_bucket_of_any_dtype(mesh, dtype):
    dtype, shapes = getattr(torch, dtype), [*LARGE, *SMALL, (3,), (0, 2)]
    for some in (shapes, shapes[:-1]):
        comm = bucket("all_gather", mesh, some, dtype)
        shards = [torch.empty(at.local_tail, dtype=dtype, device="cuda") for at in comm.layouts]
        fulls = transport.start(comm, shards).wait()
        assert [(x.shape, x.dtype) for x in fulls] == [(shape, dtype) for shape in some]
        sums = transport.start(CommOp("reduce_scatter", mesh, comm.layouts, dtype), fulls).wait()
        assert [(x.shape, x.dtype) for x in sums] == [(x.shape, dtype) for x in shards]


EXCHANGES = {
    "all_to_all": lambda x, mesh: fshard.all_to_all(x, mesh),
    "ppermute": lambda x, mesh: fshard.ppermute(x, mesh, [(i, (i + 1) % 8) for i in range(8)]),
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_the_memory_of_an_exchange_is_used_again_while_the_host_runs_ahead(mesh, name):
    def chain(x):
        for _ in range(16):
            x = EXCHANGES[name](x + 1, mesh)
        return x

    step, x = fshard.jit(chain), torch.empty(32, MIB, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_reserved() - x.nbytes
    step(x)
    assert torch.cuda.max_memory_reserved() - others <= 1.1 * step.plan(x).peak_bytes


def test_a_job_closes_its_groups_as_it_ends(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import fshard, torch\n"
        "mesh = fshard.make_mesh()\n"
        "x = fshard.psum(torch.ones(1, device=mesh.device), mesh)\n"
        "torch.distributed.all_reduce(x)\n"
        "print('ran on', x.device)\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    ended = subprocess.run(
        [*command, script], capture_output=True, text=True, timeout=300, env=os.environ, check=True
    )
    assert "cuda:0" in ended.stdout and "cuda:1" in ended.stdout
    assert "destroy_process_group" not in ended.stderr
