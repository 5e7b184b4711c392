"""compressed-tensors' packed integers."""

import numpy as np
import pytest

import cuquant
from cuquant import QTensor
from cuquant.formats import PackedInt
from tests.support import reference, vectors
from tests.support.compare import BF16, F16, F32, FLOATS, assert_same, rounded
from tests.support.decoding import assert_decodes
from tests.support.devices import ONE_OF_EACH
from tests.support.packed_weights import assert_gathers_and_multiplies, random_weight
from tests.support.samples import normal

pytestmark = pytest.mark.devices(*ONE_OF_EACH)

LAYERS = ["w3_sym", "w4_sym", "w4_asym", "w4_channel_ragged", "w8_asym"]


def peers(name):
    """The stored weight, what it was made from, and what the peer decoded it to."""
    stored, tensors = vectors.read(f"ckpt_ct_{name}/model"), vectors.read(f"ckpt_ct_{name}.expected")
    x, scales, zeros = tensors["input"], stored["layer.weight_scale"], stored.get("layer.weight_zero_point")
    format = PackedInt(int(name[1]), x.shape[1] // scales.shape[1] if scales.shape[1] > 1 else None, zeros is None)
    w = QTensor(format, x.shape, data=stored["layer.weight_packed"], scales=scales, zeros=zeros)
    return w, x, tensors["expect.layer.weight"]


@pytest.mark.parametrize("name", LAYERS)
def test_decodes_as_the_peer(device, name):
    w, _, expected = peers(name)
    assert_decodes(device, w, expected.dtype, expected, "bits")
    assert_same(rounded(reference.decode(w), expected.dtype), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_encodes_to_the_peers_bytes(name):
    expected, x, _ = peers(name)
    w = cuquant.quantize(x, expected.format)
    assert list(w.arrays) == list(expected.arrays)
    for key, array in expected.arrays.items():
        assert_same(w.arrays[key], array)


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "shuffled"),
    [
        (PackedInt(2, 24, False), (3, 19, 56), BF16, False),
        (PackedInt(5, 16, False), (2, 2, 13, 72), F16, False),
        (PackedInt(6, 12), (5, 44), F32, False),
        (PackedInt(7, None, False), (2, 9, 40), BF16, False),  # a run of eight can reach into three words
        (PackedInt(7, 10, False), (11, 37), F32, False),
        (PackedInt(4, 8, False), (2, 9, 40), F16, True),
    ],
    ids=str,
)
def test_other_widths_ragged_shapes_and_stacks(device, rng, format, shape, dtype, shuffled):
    assert_decodes(device, random_weight(rng, format, shape, dtype, shuffled=shuffled), dtype)


def test_g_idx_decides_in_every_op(device, rng):
    assert_gathers_and_multiplies(device, rng, random_weight(rng, PackedInt(4, 16), (9, 64), shuffled=True))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_a_stack_encodes_as_its_matrices_and_within_half_a_step(rng, bits, symmetric):
    format, x = PackedInt(bits, 16, symmetric), normal(rng, (3, 13, 43))
    w = cuquant.quantize(x, format)
    for name, array in w.arrays.items():
        assert_same(array, np.stack([cuquant.quantize(matrix, format).arrays[name] for matrix in x]))
    steps = np.repeat(w.arrays["scales"], 16, axis=-1)[..., :43]
    assert (np.abs(reference.decode(w) - x) <= steps * 0.5001).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_group_of_zeros_decodes_to_zeros(rng, dtype, symmetric):
    x = normal(rng, (3, 32), dtype)
    x[1, 16:] = 0
    assert not cuquant.dequantize(cuquant.quantize(x, PackedInt(4, 16, symmetric)))[1, 16:].any()


def test_a_range_beyond_float16_keeps_its_scale():
    x = np.array([[-40960, 0, 8192, 28672]], F16)
    w = cuquant.quantize(x, PackedInt(8, None, symmetric=False))
    np.testing.assert_allclose(reference.decode(w), x, atol=(40960 + 28672) / 255 / 2)


def test_zeros_are_required_if_and_only_if_asymmetric(rng):
    arrays = random_weight(rng, PackedInt(symmetric=False), (8, 128)).arrays
    with pytest.raises(ValueError, match="no array named 'zeros'"):
        QTensor(PackedInt(), (8, 128), **arrays)
    with pytest.raises(ValueError, match="needs the array zeros"):
        QTensor(PackedInt(symmetric=False), (8, 128), **{**arrays, "zeros": None})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 1}, ValueError, "bits must be 2, .* or 8, got 1"),
        ({"group_size": -2}, ValueError, "group_size.*-2"),
        ({"symmetric": "false"}, TypeError, "symmetric"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        PackedInt(**options)
