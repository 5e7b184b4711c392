"""FP8: the peers' values and bytes, every code, and tiles of every shape."""

import math

import numpy as np
import pytest

import cuquant
from cuquant import QTensor
from cuquant.formats import FP8
from tests.support import byte_weights, reference, vectors
from tests.support.compare import BF16, E4M3, E5M2, F16, F32, assert_same, rounded
from tests.support.decoding import assert_decodes
from tests.support.devices import ONE_OF_EACH
from tests.support.samples import normal, random_bytes

VECTORS = {
    "fp8_comfy_e4m3fn": (FP8(),),
    "fp8_comfy_e5m2": (FP8("e5m2"),),
    "fp8_block_transformers": (FP8(per=(128, 128)), "layer.weight", "layer.weight_scale_inv"),
    "ckpt_ct_fp8_channel": (FP8(per="row"),),
    "ckpt_ct_fp8_tensor": (FP8(),),
    "ckpt_ct_fp8_block_ragged": (FP8(per=(128, 128)),),
}
MINIFLOATS = vectors.read("minifloats")


@pytest.mark.devices(*ONE_OF_EACH)
@pytest.mark.parametrize("name", VECTORS)
def test_decodes_as_the_peers(device, name):
    byte_weights.assert_decodes_as_the_peer(device, *byte_weights.vector(name, *VECTORS[name]))


# compressed-tensors' tiles have scales in the weight's dtype, where `quantize` follows transformers.
@pytest.mark.parametrize("name", [name for name in VECTORS if name != "ckpt_ct_fp8_block_ragged"])
def test_encodes_as_the_peers(name):
    byte_weights.assert_encodes_as_the_peer(*byte_weights.vector(name, *VECTORS[name]))


def test_ragged_tiles_have_the_peers_scales_and_no_more_error():
    theirs, tensors = byte_weights.vector("ckpt_ct_fp8_block_ragged", FP8(per=(128, 128)))
    ours, x = cuquant.quantize(tensors["input"], theirs.format), tensors["input"].astype(F32)
    assert_same(rounded(ours.arrays["scales"], BF16), theirs.arrays["scales"])
    assert np.linalg.norm(reference.decode(ours) - x) <= 1.05 * np.linalg.norm(reference.decode(theirs) - x)


@pytest.mark.parametrize("per", ["tensor", "row", (1, 1024)], ids=str)
def test_rounds_as_torch(per):
    values, codes = MINIFLOATS["to_e4m3.input"], MINIFLOATS["to_e4m3.codes"]
    kept = (np.abs(values) <= 448) & (values != 0)
    w = cuquant.quantize(np.append(values[kept], F32.type(448)), FP8(per=per))
    assert_same(w.arrays["data"].view(np.uint8)[:-1], codes[kept])


@pytest.mark.parametrize(("kind", "dtype"), [("e4m3", E4M3), ("e5m2", E5M2)])
def test_every_code_at_extreme_scales(device, kind, dtype):
    scales = np.array([[1, -1, 1e-40, 3e38, 0, np.nan]], F32).T
    codes = np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1))
    with np.errstate(all="ignore"):
        expected = MINIFLOATS[kind] * scales
    for data in (codes, codes.view(dtype)):
        w = QTensor(FP8(kind, "row"), codes.shape, data=data, scales=scales)
        assert_same(device.get(cuquant.dequantize(device.move(w))), expected)


@pytest.mark.devices(*ONE_OF_EACH)
@pytest.mark.parametrize(
    ("shape", "tile", "scale_dtype", "dtype"),
    [((3, 5, 40), (2, 16), F16, BF16), ((7, 23), (3, 5), BF16, F32), ((4, 72), (1, 32), F32, F16)],
    ids=str,
)
def test_ragged_tiles_restart_in_each_matrix(device, rng, shape, tile, scale_dtype, dtype):
    scales = normal(rng, (*shape[:-2], math.ceil(shape[-2] / tile[0]), math.ceil(shape[-1] / tile[1])), scale_dtype)
    w = QTensor(FP8(per=tile), shape, data=random_bytes(rng, *shape), scales=scales)
    assert_decodes(device, w, dtype, compare="bits")


@pytest.mark.parametrize("per", ["row", (128, 128), (3, 50)], ids=str)
def test_a_stack_encodes_as_its_matrices(rng, per):
    x = normal(rng, (3, 200, 520), BF16)  # tiles cross the host's slabs
    stack = cuquant.quantize(x, FP8(per=per))
    for index, matrix in enumerate(x):
        for name, array in cuquant.quantize(matrix, FP8(per=per)).arrays.items():
            assert_same(stack.arrays[name][index], array)


@pytest.mark.parametrize("per", ["tensor", "row", (2, 16)], ids=str)
@pytest.mark.parametrize(("kind", "half_step"), [("e4m3", 2**-4), ("e5m2", 2**-3)])
def test_scales_beyond_the_weights_dtype_lose_nothing(rng, kind, half_step, per):
    for dtype, magnitude in [(F16, 1e-4), (F16, 2e-3), (F16, 0.02), (F32, 1e-37), (BF16, 1e-37), (F32, 1e37)]:
        x = normal(rng, (64, 32), dtype, magnitude)
        x[:2] = 0
        decoded, wide = reference.decode(cuquant.quantize(x, FP8(kind, per))), x.astype(np.float64)
        assert not decoded[:2].any()
        assert np.abs(decoded - wide).max() <= half_step * np.abs(wide).max()


def test_options_are_stored_in_one_spelling():
    assert repr(FP8("E5M2", [np.int64(128), 64])) == "FP8(kind='e5m2', per=(128, 64))"
    assert FP8(per="Row") == FP8(per="row")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kind": "e3m4"}, ValueError, "kind must be e4m3 or e5m2.*e3m4"),
        ({"per": "column"}, ValueError, "per must be.*column"),
        ({"per": (128,)}, ValueError, r"per must be.*\(128,\)"),
        ({"per": 128}, TypeError, "per must be.*128"),
        ({"per": (0, 128)}, ValueError, "per's rows.*0"),
        ({"per": (1, 2**31)}, ValueError, "per's columns"),
        ({"per": (1, "8")}, TypeError, "per's columns"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        FP8(**options)


def test_the_other_kind_and_transposed_scales_are_refused():
    with pytest.raises(TypeError, match=r"data must be float8_e4m3fn or uint8.*e5m2"):
        QTensor(FP8(), (2, 4), data=np.zeros((2, 4), E5M2), scales=np.ones((), F32))
    with pytest.raises(ValueError, match=r"scales must have shape \(1, 2\).*\(2, 1\)"):
        QTensor(FP8(per=(2, 2)), (2, 4), data=np.zeros((2, 4), E4M3), scales=np.ones((2, 1), F32))
