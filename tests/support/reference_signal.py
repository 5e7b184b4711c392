"""The signal ops in float64, straight from their formulas. Each gives the values and what float32 may be off by."""

import math
from fractions import Fraction

import numpy as np

from tests.support.compare import ROUNDOFF

_HALF_FILTER = [0.0020289647, 0.0093894657, -0.025543459, -0.057657383, 0.12857258, 0.44320980]
LOWPASS = np.array(_HALF_FILTER + _HALF_FILTER[::-1], np.float32)


def _wide(*arrays):
    return [np.zeros(1) if array is None else array.astype(np.float64) for array in arrays]


def _at(x, indices):
    """Along the last axis, with zeros outside."""
    padded = np.concatenate([x, np.zeros((*x.shape[:-1], 1))], -1)
    return padded[..., np.where((indices >= 0) & (indices < x.shape[-1]), indices, -1)]


def conv1d(x, weight, bias=None, *, stride=1, padding=0):
    x, weight, bias = _wide(x, weight, bias)
    taps = weight.shape[2]
    patches = _at(x, np.arange(-padding, x.shape[2] + padding - taps + 1, stride)[:, None] + np.arange(taps))
    exact, size = (np.einsum("ock,nctk->not", f(weight), f(patches)) + f(bias)[:, None] for f in (np.positive, np.abs))
    # Tensor cores may truncate where an adder rounds.
    return exact, 2 * (weight.shape[1] * taps + 1) * ROUNDOFF * size


def depthwise_conv1d(x, weight, bias=None, *, padding="causal", dilation=1, axis=-2, channel_axis=-1):
    x, weight, bias = _wide(np.moveaxis(x, (channel_axis, axis), (-2, -1)), weight, bias)
    taps = np.arange(weight.shape[1])
    offsets = -(len(taps) - 1 - taps) if padding == "causal" else taps - len(taps) // 2
    terms = _at(x, np.arange(x.shape[-1])[:, None] + offsets * dilation) * weight[:, None]
    exact, size = (f(terms).sum(-1) + f(bias)[:, None] for f in (np.positive, np.abs))
    return [np.moveaxis(a, (-2, -1), (channel_axis, axis)) for a in (exact, (len(taps) + 1) * ROUNDOFF * size)]


def snake(x, log_alpha, log_beta, *, up_filter=None, down_filter=None):
    x, alpha, beta, up, down = _wide(x, log_alpha[:, None], log_beta[:, None], up_filter, down_filter)
    frequency, gain, length, taps = np.exp(alpha), 1 / (np.exp(beta) + 1e-9), x.shape[2], np.arange(12)
    u, u_slack = x, 0
    if up_filter is not None:
        m = np.arange(2 * length)[:, None]
        k = taps[::2] + 1 - m % 2
        terms = 2 * up.reshape(-1)[k] * x[..., np.clip((m + 5 - k) // 2, 0, length - 1)]
        u, u_slack = terms.sum(-1), 7 * ROUNDOFF * np.abs(terms).sum(-1)
    wave = np.sin(u * frequency) ** 2 * gain
    # An exponential or a sine is within 3 ulp, and sin^2 changes no faster than its angle. exp(0) is exact.
    angle_slack = frequency * (u_slack + 7 * ROUNDOFF * np.abs(u) * (alpha != 0))
    a, slack = u + wave, u_slack + gain * angle_slack + ROUNDOFF * (24 * wave + np.abs(u))
    if up_filter is None:
        return a, slack
    indices, down = np.clip(2 * np.arange(length)[:, None] + taps - 5, 0, 2 * length - 1), down.reshape(-1)
    return (a[..., indices] * down).sum(-1), (slack + 13 * ROUNDOFF * np.abs(a))[..., indices] @ np.abs(down)


def _position(i, length, out_length, align_corners):
    if align_corners:
        return Fraction(i * (length - 1), max(out_length - 1, 1))
    return min(max((i + Fraction(1, 2)) * length / out_length - Fraction(1, 2), 0), length - 1)


def resize_bilinear(x, *, size, axes=(-2, -1), align_corners=False):
    (exact,) = _wide(x)
    largest = np.abs(exact)
    for axis, out_length in zip(axes, size, strict=True):
        positions = [_position(i, x.shape[axis], out_length, align_corners) for i in range(out_length)]
        below, above = (np.array([f(at) for at in positions], int) for f in (math.floor, math.ceil))
        weight = np.array([float(at % 1) for at in positions]).reshape(-1, *(1,) * (x.ndim - 1 - axis % x.ndim))
        exact = exact.take(below, axis) * (1 - weight) + exact.take(above, axis) * weight
        largest = np.maximum(largest.take(below, axis), largest.take(above, axis))
    return exact, 16 * ROUNDOFF * largest
