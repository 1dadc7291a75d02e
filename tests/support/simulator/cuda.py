"""The functions of `torch.cuda`, for the simulated devices."""

import ctypes
import os
import struct
import types

import torch

from support.simulator import memory, streams


class Philox:
    """The device's generator. Its state is a seed and an offset, as on a GPU."""

    def get_state(self):
        state = struct.pack("qq", memory.seed.value, memory.offset.value)
        with memory.unobserved():
            return torch.frombuffer(bytearray(state), dtype=torch.uint8)

    def set_state(self, state):
        with memory.unobserved():
            memory.seed.value, memory.offset.value = struct.unpack("qq", bytes(state.tolist()))

    def manual_seed(self, value):
        memory.seed.value, memory.offset.value = value % 2**63, 0


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return memory.native.sim_device(-1) if index is None else index


def _set_device(device):
    if _index(device) >= memory.visible.value:
        raise RuntimeError("CUDA error: invalid device ordinal")
    memory.native.sim_device(_index(device))


def _resize(storage, size, on_host=torch.UntypedStorage.resize_):
    """torch's FSDP frees a weight by resizing its storage."""
    if storage.device.type != "cuda":
        return on_host(storage, size)
    memory.native.sim_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _upload(storage, *, device, non_blocking=False, on_host=torch.UntypedStorage.to):
    """Unpickling moves a storage to its device."""
    if torch.device(device).type != "cuda":
        return on_host(storage, device=device, non_blocking=non_blocking)
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(device).untyped_storage()


def _clone(storage, on_host=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return on_host(storage)
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return raw.set_(storage, 0, (storage.nbytes(),)).clone().untyped_storage()


def _compile(fn, *, backend="aot_eager", options=None, real=torch.compile, **settings):
    """There is no Triton, so what Inductor would be given is traced and then run as it is."""
    return real(fn, backend="aot_eager" if backend == "inductor" else backend, **settings)


def _nothing(*_, **__):
    pass


def install(gpus):
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    numbers = range(gpus) if chosen is None else [int(n) for n in chosen.split(",") if n]
    memory.visible.value = len(numbers)
    memory.native.sim_install()

    def properties(device=None):
        uuid = f"simulated-{numbers[_index(device)]}"
        memory = {"total_memory": 80 << 30, "memory_clock_rate": 2619000, "memory_bus_width": 5120}
        return types.SimpleNamespace(major=9, minor=0, name=uuid, uuid=uuid, **memory)

    shared = {
        "_lazy_init": _nothing,
        "current_device": _index,
        "device_count": lambda: len(numbers),
    }
    vars(torch.cuda.random).update(shared)
    vars(torch.cuda).update(
        shared,
        _initialized=True,
        init=_nothing,
        is_available=lambda: bool(numbers),
        set_device=_set_device,
        _exchange_device=lambda device: _index(device),  # Dynamo tells these apart by identity.
        _maybe_exchange_device=lambda device: _index(device),
        get_device_properties=properties,
        get_device_capability=lambda *_: (9, 0),
        is_bf16_supported=lambda *_, **__: True,
        default_generators=(Philox(),) * len(numbers),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.stream,
        current_stream=streams.current_stream,
        default_stream=lambda *_: streams.default,
        synchronize=streams.synchronize,
        set_sync_debug_mode=streams.set_sync_debug_mode,
        is_current_stream_capturing=lambda: False,
        empty_cache=_nothing,
        memory_allocated=lambda *_: memory.held.value,
        max_memory_allocated=lambda *_: memory.peak.value,
        reset_peak_memory_stats=lambda *_: setattr(memory.peak, "value", memory.held.value),
    )
    torch.Tensor.record_stream = _nothing
    torch.UntypedStorage.resize_, torch.UntypedStorage.to = _resize, _upload
    torch.UntypedStorage.clone = _clone
    torch.compile = _compile
