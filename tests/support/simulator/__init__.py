"""Simulated `cuda` devices and an `nccl` backend, for a CPU build of torch.

That build leaves the CUDA dispatch key vacant. `device.cpp` fills it, so autograd's real device
threads run and tensors on two devices do not mix. The kernels are the CPU's. An asynchronous result
reads as NaN until it has been waited for. Speed, the caching allocator, cuDNN and Triton are not
modelled: this shows that code is right, and never that it has run on a GPU.

    PYTHONPATH=tests python -m support.simulator 2 python -m fshard train
"""

import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

_HERE = Path(__file__).parent


def obstacle():
    """Why the simulator cannot run here, if it cannot."""
    if torch.version.cuda or torch.version.hip:
        return "the simulated GPU needs a CPU build of torch"
    return None


@functools.cache
def library():
    """The path of `device.cpp` as a shared library, which is built once for each torch."""
    source, home = _HERE / "device.cpp", Path(torch.__file__).parent
    key = hashlib.sha256(f"{home} {torch.__version__} {source.read_text()}".encode()).hexdigest()
    built = _HERE.parents[2] / "build" / f"simulator-{key[:16]}.so"
    built.parent.mkdir(exist_ok=True)
    with open(source) as lock:  # Several test processes may want it at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            draft = built.with_suffix(".draft")
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{home}/include"]
            links = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, source, "-o", draft, *links], check=True)
            draft.replace(built)
    return built


def install(gpus):
    """Gives this process a host with `gpus` devices, for good. Call it before any backward pass."""
    from support.simulator import cuda, kernels, memory, nccl, streams

    # They stand for torch's own code, whose state `jit` does not follow.
    for module in (cuda, kernels, memory, nccl, streams):
        module.__name__ = f"torch.{module.__name__}"
    cuda.install(gpus)
    kernels.install()
    nccl.install()


def environment(gpus):
    """Variables under which every new Python process has `gpus` devices."""
    library()
    paths = [_HERE / "startup", _HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"SIMULATED_GPUS": str(gpus), "PYTHONPATH": os.pathsep.join(map(str, paths))}
