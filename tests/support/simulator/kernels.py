"""CUDA kernels that are more than the CPU's: they wait for the device, or the CPU has none."""

import torch

from support.simulator import streams
from support.simulator.memory import host, unobserved

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _synchronizing(op):
    def kernel(*args):
        streams.synchronize()
        with unobserved():
            result = op(*(host(x) if torch.is_tensor(x) else x for x in args))
            if not torch.is_tensor(result):
                return result
            out = torch.empty_like(result, device=args[0].device)
            host(out).copy_(result)
            return out

    return kernel


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert not dropout_p, "dropout in flash attention is not simulated"
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, is_causal, scale=scale)
    state = [q.new_zeros(shape, dtype=torch.int64).view(torch.uint64) for shape in ((2,), ())]
    out, lengths = torch.empty_like(q).copy_(out), (q.shape[2], k.shape[2])
    return out, lse.contiguous(), None, None, *lengths, *state, q.new_empty(0)


def _flash_backward(g, q, k, v, out, lse, _cq, _ck, _mq, _mk, _p, is_causal, *_, scale=None):
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
    grads = kernel(g, q, k, v, out, lse, 0.0, is_causal, scale=scale)
    return tuple(torch.empty_like(x).copy_(d) for x, d in zip((q, k, v), grads, strict=True))


def _fused_adamw(params, grads, means, squares, maxima, steps, *, lr, **options):
    def form(x):
        strides = [step for step, n in zip(x.stride(), x.shape, strict=True) if n != 1]
        return x.dtype, x.device, x.shape, strides

    for others in filter(None, (grads, means, squares, maxima)):
        assert list(map(form, others)) == list(map(form, params)), "dtype, device or layout differ"
    scalars = [*steps, lr] if torch.is_tensor(lr) else steps
    assert all(x.is_cuda and x.dtype == torch.float32 for x in scalars)
    with unobserved():
        lists = (list(map(host, xs)) for xs in (params, grads, means, squares, maxima, steps))
        aten._fused_adamw_(*lists, lr=host(lr).item() if torch.is_tensor(lr) else lr, **options)


def _histc(x, bins=100, min=0, max=0):
    """CUDA's takes integers too, and does not wait."""
    places = ((x.double() - min) * bins / (max - min or 1)).long().clamp(0, bins - 1).flatten()
    return x.new_zeros(bins).index_add(0, places, ((x >= min) & (x <= max)).flatten().to(x.dtype))


def install():
    reading = ("_local_scalar_dense", "equal", "nonzero", "masked_select")
    kernels = {name: _synchronizing(getattr(aten, name).default) for name in reading} | {
        "copy_": streams.copy_,
        "histc": _histc,
        "record_stream": lambda *_: None,
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_fused_adamw_": _fused_adamw,
        "_fused_adamw_.tensor_lr": _fused_adamw,
    }
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "CUDA")
