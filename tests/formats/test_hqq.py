"""HQQ: the peer's vectors in both directions, and the shapes and numbers that they lack."""

import numpy as np
import pytest

import cuquant
from cuquant import QTensor
from cuquant.formats import HQQ
from tests.support import reference, reference_packed, vectors
from tests.support.compare import BF16, F16, F32, FLOATS, assert_same, rounded
from tests.support.decoding import assert_decodes
from tests.support.devices import ONE_OF_EACH
from tests.support.packed_weights import random_weight
from tests.support.samples import normal

LAYERS = [*(f"hqq_{bits}bit_axis{axis}" for bits in (8, 4, 3, 2, 1) for axis in (0, 1)), "hqq_4bit_axis1_asfloat"]

one_of_each = pytest.mark.devices(*ONE_OF_EACH)


def peers(name):
    """The stored weight, and what the peer decoded it to."""
    tensors = vectors.read(name)
    (expected,) = (array for key, array in tensors.items() if key.startswith("expect."))
    if name == "hqq_plain_rounding":
        format, prefix = HQQ(optimize=False), ""
    else:
        format, prefix = HQQ(*(int(tensors[f"layer.{key}"]) for key in ("nbits", "group_size", "axis"))), "layer."
    data, scales, zeros = (tensors[prefix + key] for key in ("W_q", "scale", "zero"))
    data = data.view(np.int32 if format.bits == 3 else np.uint8)
    return QTensor(format, expected.shape, data=data, scales=scales, zeros=zeros), expected


@one_of_each
@pytest.mark.parametrize("name", [*LAYERS, "hqq_plain_rounding"])
def test_decodes_as_the_peer(device, name):
    w, expected = peers(name)
    assert_decodes(device, w, expected.dtype, expected, "bits")
    assert_same(reference.decode(w), expected.astype(F32))


@pytest.mark.parametrize("name", ["hqq_4bit_axis1", "hqq_3bit_axis0"])
def test_a_float32_result_keeps_the_roundings_to_16_bits(device, name):
    w, expected = peers(name)
    assert_decodes(device, w, F32, expected, "bits")


def test_plain_rounding_gives_the_peers_bytes():
    expected, _ = peers("hqq_plain_rounding")
    w = cuquant.quantize(vectors.read("hqq_plain_rounding")["input"], expected.format)
    for name, array in expected.arrays.items():
        assert_same(w.arrays[name], array)


@pytest.mark.parametrize("name", LAYERS)
def test_refinement_gives_the_peers_codes_and_scales(name):
    expected, _ = peers(name)
    arrays = cuquant.quantize(vectors.read(name)["input"], expected.format).arrays
    assert_same(arrays["data"], expected.arrays["data"])
    assert_same(arrays["scales"], expected.arrays["scales"])
    if arrays["zeros"].dtype == F32:
        # Each of 20 rounds takes a mean, which the order of its sum can move by an ulp.
        np.testing.assert_array_max_ulp(arrays["zeros"], expected.arrays["zeros"], 20)
    else:
        assert_same(arrays["zeros"], expected.arrays["zeros"])


def test_refinement_follows_only_part_of_a_large_error():
    """On paper: the scale is 1, and only the last value's error `e` is large, so it counts as `e**-0.3 / 10`.

    The first move makes the mean error worse, which the second round sees, so there are two.
    """
    x, zero = np.tile(np.array([0, 1, 1, 0.4], F32), 8), 0.0
    for _ in range(2):
        zero -= (3 * zero + (0.4 + zero) ** -0.3 / 10) / 4
    np.testing.assert_allclose(cuquant.quantize(x, HQQ(1, 4)).arrays["zeros"], zero, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_encoding_in_slabs_rounds_to_the_nearest_code(rng, axis):
    x = normal(rng, (300, 1024))
    plain, refined = (cuquant.quantize(x, HQQ(3, 64, axis, optimize)) for optimize in (False, True))
    errors = np.abs(reference.decode(plain) - x).reshape((-1, 64) if axis else (64, -1))
    assert (errors <= plain.arrays["scales"] * 0.50001).all()
    assert np.abs(reference.decode(refined) - x).mean() < errors.mean()
    padding = reference_packed.hqq_codes(plain.arrays["data"], 3, None)[len(errors) :]
    assert not padding.any()


@pytest.mark.parametrize("format", [HQQ(), HQQ(3, optimize=False), HQQ(1, axis=0)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_group_of_zeros_decodes_to_zeros(rng, format, dtype):
    x = normal(rng, (64, 64), dtype)
    group = np.s_[5] if format.axis else np.s_[:, 5]
    x[group] = 0
    assert not cuquant.dequantize(cuquant.quantize(x, format))[group].any()


def test_a_narrow_group_far_from_zero_survives_float16(rng):
    x = rng.uniform(100, 100.2, (2, 64)).astype(F16)
    np.testing.assert_allclose(cuquant.dequantize(cuquant.quantize(x, HQQ(8))), x, rtol=2**-9)


def test_a_scale_that_overflows_is_an_error():
    with pytest.raises(ValueError, match=r"x must span a range that float16 can hold"):
        cuquant.quantize(np.tile(np.array([-6e4, 6e4], F16), 256), HQQ(1))


@one_of_each
@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        (HQQ(3, 7), (13, 21), F16),  # runs of one, and a short last field
        (HQQ(3, 25, 0), (25, 300), F32),
        (HQQ(4, 6, 0), (9, 14), BF16),
        (HQQ(2, 200, 0), (2, 100, 136), F16),  # tiles down and across, the last ones short
        (HQQ(8, 24), (50, 180), BF16),  # groups that cross rows
    ],
    ids=str,
)
def test_ragged_shapes(device, rng, format, shape, dtype):
    assert_decodes(device, random_weight(rng, format, shape, dtype), dtype, compare="bits")


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_extreme_scales_and_zeros(device, dtype):
    numbers = rounded(np.array([1e-40, 6e-8, 0, -0.0, 7.3, 60000, 3e38, np.inf, np.nan], F32), dtype)
    scales, zeros = (array.reshape(-1, 1)[:80] for array in np.meshgrid(numbers, numbers))
    data = np.tile(np.arange(0, 256, 4, np.uint8), (40, 1))
    assert_decodes(device, QTensor(HQQ(), (80, 64), data=data, scales=scales, zeros=zeros), F32, compare="bits")


@one_of_each
def test_scales_and_zeros_must_share_a_dtype(device, rng):
    w = random_weight(rng, HQQ(), (2, 64))
    out, arrays = device.out(w.shape, F32), {**device.move(w).arrays, "zeros": device.zeros((2, 1), F32)}
    with pytest.raises(TypeError, match=r"zeros must be float16.*float32"):
        cuquant.dequantize(QTensor(w.format, w.shape, **arrays), out=out)
    assert device.is_poisoned(out)


def test_optimize_is_no_part_of_the_stored_format():
    assert HQQ(optimize=False) in {HQQ(4, 64, 1)}


@pytest.mark.parametrize(
    ("options", "shape", "error", "message"),
    [
        ({"bits": 5}, (8, 64), ValueError, "bits must be 8, 4, 3, 2 or 1, got 5"),
        ({"axis": -1}, (8, 64), ValueError, "axis must be 0 or 1, got -1"),
        ({"group_size": None}, (8, 64), TypeError, "group_size"),
        ({"optimize": "no"}, (8, 64), TypeError, "optimize"),
        ({}, (8, 60), ValueError, r"multiple of 64 values.*\(8, 60\)"),
        ({}, (3, 64), ValueError, "multiple of 2 groups, got 3"),
        ({"bits": 1, "group_size": 4, "axis": 0}, (8, 64), ValueError, "multiple of 8 values in a group, got 4"),
    ],
)
def test_bad_options_and_shapes(options, shape, error, message):
    with pytest.raises(error, match=message):
        cuquant.quantize(np.zeros(shape, F32), HQQ(**options))
