"""CUDA kernels that are more than the CPU's: they wait for the device, or the CPU has none."""

import functools
import itertools
import sys
import types

import torch
from torch.nn.attention import SDPBackend

from support.simulator import streams
from support.simulator.memory import host, unobserved

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_bitsandbytes = torch.library.Library("bitsandbytes", "IMPL")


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


def _choice(q, k, v, attn_mask=None, *_, **__):
    """For code that asks torch beforehand. `device.cpp` answers when attention is called."""
    fits = q.dtype.itemsize == 2 and q.shape[3] == v.shape[3] <= 256 and attn_mask is None
    flash = fits and torch.backends.cuda.flash_sdp_enabled()
    return int(SDPBackend.FLASH_ATTENTION if flash else SDPBackend.MATH)


def _attend(q, k, v, bias, scale):
    """The output and log-sum-exp for (tokens, heads, size), from their definition."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale + bias
    weights = aten._safe_softmax(scores, -1)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1).nan_to_num(neginf=0)


def _attend_backward(g, q, k, v, out, lse, bias, scale):
    """It trusts `out` and `lse`, as the real kernels do."""
    heads, g, q = k.shape[1], g.double(), q.double()
    k, v = (x.double().repeat_interleave(q.shape[1] // heads, 1) for x in (k, v))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale + bias - lse[..., None]).exp()
    centered = torch.einsum("qhd,khd->hqk", g, v) - (g * out).sum(-1).T[..., None]
    scores = weights * centered * scale
    dk, dv = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((scores, q), (weights, g)))
    dq = torch.einsum("hqk,khd->qhd", scores, k)
    return dq, *(x.unflatten(1, (heads, -1)).sum(2) for x in (dk, dv))


def _sequences(q, k, offsets_q, offsets_k, max_q, max_k, causal, left, right):
    """Each sequence's queries, keys and bias. Its last query lies on its last key."""
    assert q.dtype.itemsize == 2 and q.shape[2] % 8 == 0 and q.stride(2) == k.stride(2) == 1
    assert offsets_q.dtype == offsets_k.dtype == torch.int32
    assert (offsets_q[0], offsets_k[0], offsets_q[-1], offsets_k[-1]) == (0, 0, len(q), len(k))
    spans = (itertools.pairwise(x.tolist()) for x in (offsets_q, offsets_k))
    for (a, b), (c, d) in zip(*spans, strict=True):
        assert 0 < b - a <= max_q and 0 < d - c <= max_k
        ahead = torch.arange(c, d) - (torch.arange(a, b)[:, None] + d - b)
        hidden = (ahead > 0) & causal | (ahead > right) & (right >= 0)
        hidden |= (ahead < -left) & (left >= 0)
        yield slice(a, b), slice(c, d), torch.where(hidden, -torch.inf, 0)


def _on_host(kernel):
    """Runs `kernel` on the memory of its operands, and puts its results on their device."""

    @functools.wraps(kernel)
    def wrapped(*args, **kwargs):
        with unobserved():
            results = kernel(*(host(x, False) if torch.is_tensor(x) else x for x in args), **kwargs)
            outs = [x if x is None else torch.empty_like(x, device=args[0].device) for x in results]
            for out, result in zip(outs, results, strict=True):
                if out is not None:
                    host(out).copy_(result)
            return tuple(outs)

    return wrapped


@_on_host
def _varlen(q, k, v, *options, scale, window_size_left, window_size_right):
    *lengths, dropout_p, causal, _ = options
    assert not dropout_p, "dropout in flash attention is not simulated"
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for a, b, bias in _sequences(q, k, *lengths, causal, window_size_left, window_size_right):
        out[a], lse[:, a] = _attend(q[a], k[b], v[b], bias, scale)
    return out, lse, *(torch.empty(0) for _ in range(3))


@_on_host
def _varlen_backward(g, q, k, v, out, lse, *options, scale, window_size_left, window_size_right):
    *lengths, _, causal, _, _ = options
    assert lse.is_contiguous() and lse.shape == (q.shape[1], len(q))
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for a, b, bias in _sequences(q, k, *lengths, causal, window_size_left, window_size_right):
        dq[a], dk[b], dv[b] = _attend_backward(
            g[a], q[a], k[b], v[b], out[a], lse[:, a], bias, scale
        )
    return dq, dk, dv


def _rows(bias, causal, *operands):
    """For each row of the batch, its operands as (tokens, heads, size) and then its bias."""
    q, k = operands[-3:-1]
    assert q.shape[1] == k.shape[1], "the efficient kernel takes no groups of heads"
    if bias is None:
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1) & causal
        bias = torch.where(future, -torch.inf, 0).expand(len(q), 1, -1, -1)
    else:
        assert bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.shape[2]) and not causal
        assert bias.stride(3) == 1 and all(step % 8 == 0 for step in bias.stride()[:3])
    return zip(*(x.transpose(1, 2) for x in operands), bias, strict=True)


@_on_host
def _efficient(q, k, v, bias, _, dropout_p=0.0, is_causal=False, *, scale):
    """torch never picks this here. It is for code that calls it by name."""
    assert not dropout_p, "dropout in efficient attention is not simulated"
    results = [_attend(*row, scale) for row in _rows(bias, is_causal, q, k, v)]
    out, lse = map(torch.stack, zip(*results, strict=True))
    lse = torch.nn.functional.pad(lse.float(), (0, -q.shape[2] % 32), value=torch.inf)
    return out.to(q.dtype).transpose(1, 2), lse, torch.empty(0), torch.empty(0)


@_on_host
def _efficient_backward(g, q, k, v, bias, out, lse, _s, _o, _p, _m, is_causal=False, *, scale):
    assert lse.is_contiguous() and lse.shape[2] == q.shape[2] + -q.shape[2] % 32
    rows = zip(_rows(bias, is_causal, g, out, q, k, v), lse[..., : q.shape[2]], strict=True)
    grads = [_attend_backward(g, *qkv, out, x, bias, scale) for (g, out, *qkv, bias), x in rows]
    stacked = map(torch.stack, zip(*grads, strict=True))
    return *(x.to(q.dtype).transpose(1, 2) for x in stacked), None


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


def _addmm_into(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """A product of 16-bit factors that is never rounded to 16 bits."""
    assert left.dtype == right.dtype and total.dtype == out.dtype == out_dtype
    return out.copy_(total.addmm(left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha))


def _of_bitsandbytes(name):
    def on_cpu(*args):
        results = getattr(torch.ops.bitsandbytes, name)(*args)
        return [results] if torch.is_tensor(results) else results

    def kernel(*args):
        assert all(x.is_cuda and x.is_contiguous() for x in args if torch.is_tensor(x))
        results = _on_host(on_cpu)(*args)
        return results if len(results) > 1 else results[0]

    return kernel


def install():
    # bitsandbytes would load its CUDA backend, which needs a real driver.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")
    for name in ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"):
        _bitsandbytes.impl(name, _of_bitsandbytes(name), "CUDA")
    reading = ("_local_scalar_dense", "equal", "nonzero", "masked_select")
    kernels = {name: _synchronizing(getattr(aten, name).default) for name in reading} | {
        "copy_": streams.copy_,
        "addmm.dtype_out": _addmm_into,
        "histc": _histc,
        "record_stream": lambda *_: None,
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_fused_sdp_choice": _choice,
        "_flash_attention_forward": _varlen,
        "_flash_attention_backward": _varlen_backward,
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_fused_adamw_": _fused_adamw,
        "_fused_adamw_.tensor_lr": _fused_adamw,
    }
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "CUDA")
