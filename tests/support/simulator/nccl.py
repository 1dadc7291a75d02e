"""An `nccl` backend over gloo. It refuses what NCCL refuses, and results appear only at `wait`."""

import os
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist

from support.simulator import streams
from support.simulator.memory import host, poison, same_bits, unobserved

_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float8_e5m2, torch.float8_e4m3fn, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64),
}


class Call(NamedTuple):
    kind: str
    nbytes: int
    thread: str


calls = []


class Work(dist.Work):
    """`outs` are poisoned until `wait` fills them from `results`. `reads` must not change."""

    def __init__(self, work, reads, outs, results):
        super().__init__()
        self.work, self.outs, self.results = work, outs, results
        self.reads = [(x, host(x).clone()) for x in reads]
        for x in outs:
            poison(x)
        for x, data in self.reads:  # An all-gather's input may lie within its output.
            host(x).copy_(data)

    def wait(self, timeout=None):
        if timeout:
            streams.synchronize()
        with unobserved():
            if self.work is not None:
                self.work.wait()
            if not all(same_bits(*read) for read in self.reads):
                raise AssertionError("RACE: an operand changed while NCCL was reading it")
            for x, data in zip(self.outs, self.results, strict=True):
                host(x).copy_(data.view(x.shape))
        self.work, self.reads, self.outs, self.results = None, (), (), ()
        return True

    def get_future(self):
        future, outs = torch.futures.Future(), list(self.outs)
        self.wait()
        future.set_result(outs)
        return future


class Group(dist.Work):
    """Collectives that were launched together."""

    def __init__(self, works):
        super().__init__()
        self.works = works

    def wait(self, timeout=None):
        return all(work.wait(timeout) for work in self.works)


class Nccl(dist.ProcessGroup):
    def __init__(self, options, _):
        super().__init__(options.group_rank, options.group_size)
        self.store, self.name, self.connected = options.store, options.group_id, False
        self.gloo = dist.ProcessGroupGloo(options.store, self.rank(), self.size(), options.timeout)

    @property
    def group_name(self):
        return self.name

    def getGroupName(self):
        return self.name

    def getBackendName(self):
        return "simnccl"

    def _set_sequence_number_for_group(self):
        pass

    def _operand(self, kind, *xs):
        """A copy on the host of the first of `xs`, once all have passed NCCL's checks."""
        for x in xs:
            if not x.is_cuda and "cpu:" in dist.get_backend_config(self):
                return x.clone()
            if not x.is_cuda:
                raise RuntimeError("No backend type associated with device type cpu")
            if not x.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            if x.dtype not in _DTYPES:
                raise TypeError(f"Input tensor data type is not supported for NCCL: {x.dtype}")
        if not self.connected:
            self._connect(kind, xs[0].device)
        calls.append(Call(kind, max(x.nbytes for x in xs), threading.current_thread().name))
        return host(xs[0]).clone()

    def _connect(self, kind, device):
        if kind in ("send", "recv"):  # NCCL would hang, unless every rank happened to take part.
            raise AssertionError("A group's first call must include every rank")
        self.connected = True
        gpu = os.environ.get("NCCL_HOSTID"), torch.cuda.get_device_properties(device).uuid
        self.store.set(f"gpu{self.rank()}", str(gpu))
        if len({self.store.get(f"gpu{rank}") for rank in range(self.size())}) < self.size():
            raise RuntimeError("Duplicate GPU detected")

    def _reduce(self, data, op):
        """In the dtype of `data`, as NCCL does, so bfloat16 rounds at every rank."""
        average, options = op == dist.ReduceOp.AVG, dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if average else op
        return self.gloo.allreduce([data.div_(self.size()) if average else data], options)

    @unobserved()
    def allreduce(self, xs, options=None):
        data = self._operand("all_reduce", *xs)
        op = options.reduceOp if options else dist.ReduceOp.SUM
        return Work(self._reduce(data, op), [], xs, [data])

    @unobserved()
    def all_gather_single(self, out, x, options=None):
        data = self._operand("all_gather", x, out).view(-1)
        rows = data.new_empty(self.size(), len(data))
        return Work(self.gloo.allgather([list(rows)], [data]), [x], [out], [rows])

    @unobserved()
    def reduce_scatter_single(self, out, x, options):
        data = self._operand("reduce_scatter", x, out).view(self.size(), -1)
        return Work(self._reduce(data, options.reduceOp), [x], [out], [data[self.rank()]])

    @unobserved()
    def all_to_all_single(self, out, x, out_sizes, sizes, options=None):
        data = self._operand("all_to_all", x, out)
        rows = data.new_empty(out.shape)
        return Work(self.gloo.alltoall_base(rows, data, out_sizes, sizes), [x], [out], [rows])

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    def allreduce_coalesced(self, xs, options=None):
        return Group([self.allreduce([x], options) for x in xs])

    def all_gather_single_coalesced(self, outs, xs, options=None):
        return Group(list(map(self.all_gather_single, outs, xs)))

    def reduce_scatter_single_coalesced(self, outs, xs, options):
        return Group([self.reduce_scatter_single(*x, options) for x in zip(outs, xs, strict=True)])

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    @unobserved()
    def alltoall(self, outs, xs, options=None):
        self._operand("all_to_all", *xs, *outs)
        data, sizes = torch.cat([host(x).view(-1) for x in xs]), [x.numel() for x in xs]
        rows = data.new_empty(sum(counts := [x.numel() for x in outs]))
        work = self.gloo.alltoall_base(rows, data, counts, sizes)
        return Work(work, xs, outs, rows.split(counts))

    @unobserved()
    def allgather(self, outs, xs, options=None):
        data = self._operand("all_gather", *xs)
        rows = [torch.empty_like(data) for _ in outs[0]]
        return Work(self.gloo.allgather([rows], [data]), xs, outs[0], rows)

    @unobserved()
    def broadcast(self, xs, options):
        data = self._operand("broadcast", *xs)
        return Work(self.gloo.broadcast([data], options), [], xs, [data])

    @unobserved()
    def send(self, xs, peer, tag):
        return Work(self.gloo.send([self._operand("send", *xs)], peer, tag), xs, [], [])

    @unobserved()
    def recv(self, xs, peer, tag):
        data = self._operand("recv", *xs)
        return Work(self.gloo.recv([data], peer, tag), [], xs, [data])

    def gather(self, *args):  # Of objects, on the CPU, as is `scatter`.
        return self.gloo.gather(*args)

    def scatter(self, *args):
        return self.gloo.scatter(*args)

    def barrier(self, options=None):
        return self.gloo.barrier()


def install():
    """This torch has no NCCL and refuses the name, so groups that ask for it get another."""
    dist.Backend.register_backend("simnccl", Nccl, extended_api=True, devices=["cuda"])
    make = dist.distributed_c10d._new_process_group_helper

    def renaming(size, rank, ranks, backend, *args, **kwargs):
        name = backend if "simnccl" in backend else backend.replace("nccl", "simnccl")
        return make(size, rank, ranks, dist.Backend(name), *args, **kwargs)

    dist.distributed_c10d._new_process_group_helper = renaming
