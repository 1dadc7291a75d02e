"""The simulated device's memory and counters, as the simulator itself sees them."""

import contextlib
import ctypes

import torch

from support import simulator

native = ctypes.CDLL(simulator.library())
visible, held, peak, seed, offset = (
    ctypes.c_int64.in_dll(native, f"sim_{name}")
    for name in ("count", "held", "peak", "seed", "offset")
)


@contextlib.contextmanager
def unobserved():
    """Operators within are hidden from modes, transforms and autograd, as a driver's work is."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.PythonDispatcher, True),
    ):
        yield


def host(x, writes=True):
    """A CPU tensor on the memory of `x`."""
    return torch.ops.sim.host_view(x, writes) if x.is_cuda else x


def poison(x):
    inexact = x.is_floating_point() or x.is_complex()
    host(x).fill_(float("nan") if inexact else 255 if x.dtype == torch.uint8 else 1)


def same_bits(a, b):
    dense = (host(x).resolve_conj().clone(memory_format=torch.contiguous_format) for x in (a, b))
    return torch.equal(*(x.view(-1).view(torch.uint8) for x in dense))
