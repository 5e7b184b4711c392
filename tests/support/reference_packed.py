"""HQQ, GPTQ, AWQ and compressed-tensors' integers, a bit at a time, sharing no code with the library."""

import math

import numpy as np

from tests.support.compare import F32


def stream(words, bits, count):
    """The codes of the bit stream along the last axis."""
    single = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    digits = single[..., : count * bits].reshape(*words.shape[:-1], count, bits)
    return np.packbits(digits, axis=-1, bitorder="little")[..., 0].astype(np.int16)


def hqq_codes(words, bits, rows):
    fields = 10 if bits == 3 else 8 // bits
    return np.concatenate([(words >> bits * field) % 2**bits for field in reversed(np.arange(fields))])[:rows]


@np.errstate(all="ignore")
def _hqq(w):
    format, dtype = w.format, w.arrays["scales"].dtype
    rows = math.prod(w.shape) // format.group_size if format.axis == 1 else format.group_size
    codes = hqq_codes(w.arrays["data"], format.bits, rows).astype(F32)
    difference = (codes - w.arrays["zeros"].astype(F32)).astype(dtype)
    return (difference.astype(F32) * w.arrays["scales"].astype(F32)).astype(dtype).astype(F32)


@np.errstate(all="ignore")
def _grouped(w, codes, zeros, scales):
    """All three have the weight's rows, then its columns or groups."""
    columns = np.arange(w.shape[-1])
    group = w.arrays.get("g_idx", columns // w.format.group_size if w.format.group_size else 0 * columns)
    return (codes - zeros[..., group]).astype(F32) * scales[..., group].astype(F32)


def _gptq(w):
    (rows, columns), bits = w.shape, w.format.bits
    zeros = (stream(w.arrays["zeros"], bits, rows) + {1: 1, 2: 0}[w.format.version]) % 2**bits
    return _grouped(w, stream(w.arrays["data"].T, bits, columns), zeros.T, w.arrays["scales"].T)


def _awq(w):
    row = np.arange(w.shape[0])
    nibble = row // 8 * 8 + np.array([0, 4, 1, 5, 2, 6, 3, 7])[row % 8]
    codes, zeros = (stream(w.arrays[name], 4, len(row))[:, nibble].T for name in ("data", "zeros"))
    return _grouped(w, codes, zeros, w.arrays["scales"].T)


def _packed_int(w):
    bits, scales = w.format.bits, np.atleast_2d(w.arrays["scales"])
    if w.format.symmetric:
        zeros = np.full(scales.shape, 2 ** (bits - 1))
    else:
        zeros = stream(w.arrays["zeros"].swapaxes(-1, -2), bits, scales.shape[-2]).swapaxes(-1, -2)
    return _grouped(w, stream(w.arrays["data"], bits, w.shape[-1]), zeros, scales)


DECODERS = {"hqq": _hqq, "gptq": _gptq, "awq": _awq, "packed_int": _packed_int}
