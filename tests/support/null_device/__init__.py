"""torch's CUDA build on a device that runs no kernel.

`device.cpp` is preloaded in place of the CUDA runtime and its libraries, and reports eight H100s.
All above it is real: the choice of kernels, their checks on the host, both caching allocators, the
NCCL process group, Inductor and Triton. So it shows what a step asks of a GPU. It gives no values
and no times, and is never a GPU.

    PYTHONPATH=tests python -m support.null_device python -m pytest tests/cuda
"""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
_SITE = Path(sysconfig.get_path("purelib"))
_ENTRY_POINT = re.compile(r"\b(?:__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl|cudnnBackend|cudnnSetStr)\w*")
_HARMLESS = re.compile("GetError|GetVersion|ncclGetLastError")
"""These need no device, so the real ones serve."""
_FOUND_BY_NAME = "cuInit cuDevicePrimaryCtxRetain cuCtxSetCurrent cuModuleUnload"
_FOUND_BY_NAME += " cuCtxPushCurrent_v2 cuCtxPopCurrent_v2"


def is_active():
    return "NULL_DEVICE" in os.environ


def library():
    """The path of the library, which is built once for each torch."""
    source, version = _HERE / "device.cpp", importlib.metadata.version("torch")
    key = hashlib.sha256(f"{_SITE} {version} {source.read_text()}".encode()).hexdigest()
    built = _ROOT / "build" / "null-device" / key[:16] / "libcuda.so.1"
    if built.exists():
        return built
    headers = _SITE / "nvidia/cu13/include"
    if not headers.exists():
        raise SystemExit(f"The null device needs a CUDA 13 build of torch, and this is {version}.")
    built.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=built.parent) as folder:
        stubs = (f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in _imported())
        Path(folder, "stubs.c").write_text("".join(stubs))
        flags = ["-O1", "-w", "-fPIC", "-shared", f"-Wl,-soname,{built.name}", f"-I{headers}"]
        flags.append(f"-I{_SITE}/triton/backends/nvidia/include")
        subprocess.run(["g++", *flags, source, "-xc", "stubs.c"], cwd=folder, check=True)
        Path(folder, "libcuda.so").symlink_to(built.name)
        Path(folder, "libcuda.so").replace(built.with_name("libcuda.so"))
        Path(folder, "a.out").replace(built)
    return built


def _imported():
    """The entry points that torch or Triton calls."""
    names = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    command = ["nm", "-D", "--undefined-only", *(f"{_SITE}/torch/lib/lib{n}.so" for n in names)]
    torchs = _ENTRY_POINT.findall(subprocess.check_output(command, text=True))
    tritons = re.findall(r"\bcu[A-Z]\w*", (_SITE / "triton/backends/nvidia/driver.c").read_text())
    return sorted({n for n in torchs + tritons + _FOUND_BY_NAME.split() if not _HARMLESS.search(n)})


def environment():
    """Variables under which every new process is on the null device.

    It has caches of its own, since what is tuned here must never reach a real GPU.
    """
    built = library()
    caches = built.parents[1]
    paths = [_ROOT, _HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "NULL_DEVICE": "1",
        "LD_PRELOAD": str(built),
        "LD_LIBRARY_PATH": str(built.parent),
        "TRITON_LIBCUDA_PATH": str(built.parent),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(caches / "kernels"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # Else torch asks NVML, which is not there.
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
