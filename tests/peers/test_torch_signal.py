"""The convolutions, SnakeBeta and resizing against torch on a CPU, which computes in float64 from the same inputs."""

import pytest
import torch
from torch.nn import functional

import cuquant
from tests.peers.exchange import as_numpy, every_dtype
from tests.support.compare import assert_rounds_from

pytestmark = [every_dtype, pytest.mark.usefixtures("rng")]


def normal(dtype, *shapes, scale=1.0):
    return [(torch.randn(shape) * scale).to(dtype) for shape in shapes]


def wide(*tensors):
    return [tensor.double() for tensor in tensors]


def assert_agrees(ours, theirs, dtype, slack):
    assert ours.dtype == dtype
    assert_rounds_from(as_numpy(ours), theirs.numpy(), slack, as_numpy(ours).dtype)


@pytest.mark.parametrize(("taps", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (1, 1, 0), (10, 5, 0), (4, 3, 6)])
def test_conv1d(dtype, taps, stride, padding):
    x, bias = normal(dtype, (2, 80, 301), (48,))
    (weight,) = normal(dtype, (48, 80, taps), scale=0.05)
    theirs = functional.conv1d(*wide(x, weight, bias), stride=stride, padding=padding)
    assert_agrees(cuquant.conv1d(x, weight, bias, stride=stride, padding=padding), theirs, dtype, 2e-5)


@pytest.mark.parametrize(
    ("padding", "taps", "dilation"), [("causal", 4, 1), ("causal", 3, 5), ("same", 31, 1), ("same", 4, 2)]
)
def test_depthwise_conv1d(dtype, padding, taps, dilation):
    x, weight, bias = normal(dtype, (2, 24, 90), (24, taps), (24,))
    before = taps - 1 if padding == "causal" else taps // 2
    padded = functional.pad(x, (before * dilation, (taps - 1 - before) * dilation))
    theirs = functional.conv1d(*wide(padded, weight[:, None], bias), dilation=dilation, groups=24)
    options = {"padding": padding, "dilation": dilation}
    assert_agrees(cuquant.depthwise_conv1d(x, weight, bias, axis=2, channel_axis=1, **options), theirs, dtype, 2e-5)
    assert_agrees(cuquant.depthwise_conv1d(x.mT.contiguous(), weight, bias, **options).mT, theirs, dtype, 2e-5)


def test_depthwise_conv1d_over_frames(dtype):
    x, weight, bias = normal(dtype, (9, 6, 5, 7), (6, 3), (6,))
    clip, kernel = x.transpose(0, 1)[None], weight[:, None, :, None, None]
    theirs = functional.conv3d(*wide(clip, kernel, bias), padding="same", groups=6)[0].transpose(0, 1)
    assert_agrees(
        cuquant.depthwise_conv1d(x, weight, bias, padding="same", axis=0, channel_axis=1), theirs, dtype, 5e-6
    )


@pytest.mark.parametrize("length", [1, 4, 200])
def test_snake(dtype, length):
    (x,), logs = normal(dtype, (2, 5, length)), normal(dtype, (5,), (5,), scale=0.3)
    up, down = normal(torch.float32, (1, 1, 12), (1, 1, 12), scale=0.2)

    def activated(u):
        frequency, scale = (log.double().exp()[:, None] for log in logs)
        return u + (u * frequency).sin() ** 2 / (scale + 1e-9)

    def resampled(convolve, signal, ends, taps):
        return convolve(functional.pad(signal, ends, "replicate"), taps.double().expand(5, 1, 12), stride=2, groups=5)

    assert_agrees(cuquant.snake(x, *logs), activated(x.double()), dtype, 2e-5)
    doubled = 2 * resampled(functional.conv_transpose1d, x.double(), (5, 5), up)[..., 15:-15]
    theirs = resampled(functional.conv1d, activated(doubled), (5, 6), down)
    assert_agrees(cuquant.snake(x, *logs, up_filter=up, down_filter=down), theirs, dtype, 2e-5)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(48, 74), (7, 10), (1, 100), (24, 37)], ids=str)
def test_resize_bilinear(dtype, size, align_corners):
    (x,), options = normal(dtype, (2, 3, 24, 37)), {"size": size, "align_corners": align_corners}
    theirs = functional.interpolate(x.double(), mode="bilinear", **options)
    assert_agrees(cuquant.resize_bilinear(x, **options), theirs, dtype, 3e-6)
    ours = cuquant.resize_bilinear(x[0].permute(1, 2, 0), axes=(0, 1), **options)
    assert_agrees(ours.permute(2, 0, 1), theirs[0], dtype, 3e-6)
