"""`quantize`: the peers' bytes, and what every format in the registry must do."""

import numpy as np
import pytest

import cuquant
from cuquant import formats
from tests.support import reference, vectors
from tests.support.compare import E4M3, F16, F32, FLOATS, assert_same
from tests.support.devices import Host
from tests.support.layouts import AWKWARD
from tests.support.samples import VARIANTS, normal

ENCODED = [name for name in vectors.WEIGHTS if vectors.load(name).input is not None]
CONVENTIONS = formats.NVFP4.variants()

# The largest error in a block, as a share of the block's largest magnitude: half of the table's widest gap,
# with the rounding of the scale. Int4's 7.5 is clipped to 7. A new format needs a line here.
WORST_ERROR = {"nf4": 0.152, "fp4": 1 / 6, "codebook8": 0.00704, "nvfp4": 1 / 6 * 17 / 16, "int4": 1 / 15 + 2**-7}

every_variant = pytest.mark.parametrize("format", VARIANTS, ids=str)


def contents(w):
    return {name: array.tobytes() for name, array in w.arrays.items()}


@pytest.mark.parametrize("name", ENCODED)
def test_gives_the_peers_bytes(name):
    vector = vectors.load(name)
    w = cuquant.quantize(vector.input, vector.format)
    assert (w.shape, w.dtype) == (vector.input.shape, vector.input.dtype)
    # Nested scales depend on the order in which their mean was summed.
    for key in ["data"] if getattr(vector.format, "nested", False) else w.arrays:
        assert_same(w.arrays[key].ravel(), vector.arrays[key].ravel())


@pytest.mark.parametrize("name", ["bnb_nf4_5", "bnb_nf4_7", "bnb_fp4_5"])
def test_nested_scales_are_at_least_as_near_as_the_peers(name):
    """Its 8-bit encoder goes through 65,536 bins, so it sometimes picks the second nearest code."""
    vector = vectors.load(name)
    arrays = cuquant.quantize(vector.input, vector.format).arrays
    slack = 4 * np.spacing(vector.arrays["nested_offset"])
    for key in ("nested_offset", "nested_scales"):
        np.testing.assert_allclose(arrays[key], vector.arrays[key], rtol=0, atol=slack)
    absmax = np.abs(vector.input.astype(F32)).reshape(-1, vector.format.blocksize).max(axis=1)
    decoded = reference.blockwise(arrays["scales"], arrays["nested_scales"], reference.TABLES["int8"], 256, len(absmax))
    peers_error = np.abs(vectors.read(name)["expect.absmax"] - absmax)
    assert (np.abs(decoded + arrays["nested_offset"] - absmax) <= peers_error + slack).all()


def test_gives_torchaos_swizzled_bytes():
    vector = vectors.load("nvfp4_torchao_swizzled")
    arrays = cuquant.quantize(vector.input, vector.format).arrays
    assert_same(arrays["data"], vector.arrays["data"])
    assert_same(reference.swizzle(arrays["scales"]), vector.arrays["scales"].view(np.uint8).ravel())


@pytest.mark.parametrize("format", CONVENTIONS, ids=str)
def test_e2m1_ties_go_to_the_even_code(format):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    x = np.array([[*ties, *-np.array(ties)], [2688] + [0] * 15], F32)  # both scales of the first row are 1
    even = [0, 1, 1, 2, 2, 4, 4, 6]
    assert_same(reference.decode(cuquant.quantize(x, format))[0], np.array([*even, *-np.array(even)], F32), "values")


def test_int4_worked_value():
    w = cuquant.quantize(np.array([[15, -15, 1, 3, -5], [0, 0, 0, 0, 7.5]], F16), formats.Int4(4))
    assert_same(w.arrays["scales"], np.array([[2, 5 / 7.5], [2**-10, 1]], F16))
    assert_same(w.arrays["data"], np.array([[0x87, 0x20, 0x08], [0, 0, 0x07]], np.uint8))


def test_swizzled_scales_are_padded_with_zeros(rng):
    scales = cuquant.quantize(normal(rng, (130, 80)), formats.NVFP4("comfyui")).arrays["scales"]
    assert (scales.shape, scales.dtype) == ((256, 8), E4M3)
    whole = reference.unswizzle(scales, 256, 8)
    assert whole[:130, :5].all()
    assert np.count_nonzero(whole) == 130 * 5


@every_variant
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_round_trip_is_within_half_a_step_at_any_magnitude(rng, format, dtype):
    for scale in (1e-2, 1, 1e4) if dtype == F16 else (1e-33, 1e-2, 1, 1e37):
        x = normal(rng, (300, 512), dtype, scale)  # more than one slab
        wide = x.astype(np.float64)
        error = np.abs(reference.decode(cuquant.quantize(x, format)) - wide).max()
        nesting = 0.00704 * getattr(format, "nested", False)
        assert error <= (WORST_ERROR[format.name] + nesting) * np.abs(wide).max()


@every_variant
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_decode_to_zeros(rng, format, dtype):
    x = normal(rng, (3, 4096), dtype, 1e-2)
    x[1] = 0
    for values in (x, np.zeros_like(x)):
        decoded = reference.decode(cuquant.quantize(values, format))
        assert np.isfinite(decoded).all()
        assert not decoded[1].any()


@every_variant
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_smallest_numbers_decode_to_small_numbers(rng, format, dtype):
    for scale in (1e-7, 1e-5) if dtype == F16 else (1e-44, 1e-41, 1e-39, 1e-36):
        x = normal(rng, (4, 128), dtype, scale)
        wide = x.astype(np.float64)
        assert np.abs(reference.decode(cuquant.quantize(x, format)) - wide).max() <= np.abs(wide).max()


@every_variant
def test_views_give_the_bytes_of_their_copy_and_are_unchanged(rng, format):
    host, x = Host([]), normal(rng, (6, 48), F16)
    views = [*(host.put(x, layout) for layout in AWKWARD), x.astype(">f2"), host.put(x)]
    views[-1].flags.writeable = False
    for view in views:
        assert contents(cuquant.quantize(view, format)) == contents(cuquant.quantize(x, format))
    host.check_memory()


@pytest.mark.parametrize("name", formats.names())
def test_a_name_means_the_default_variant(rng, name):
    w = cuquant.quantize(normal(rng, (2, 32)), name)
    assert w.format == type(w.format).variants()[0]
    assert w.format.name == name


@pytest.mark.parametrize(
    ("x", "format", "error", "message"),
    [
        (np.array([[1, np.nan]], F32), "nf4", ValueError, r"x must be finite.*nan.*\(0, 1\)"),
        (np.array([-np.inf], F16), "int4", ValueError, "x must be finite.*-inf"),
        (np.r_[np.zeros(200_000), np.inf].astype(F32), "fp4", ValueError, r"\(200000,\)"),
        (np.zeros(4), "nf4", TypeError, "x must be.*float64"),
        (np.zeros(4, np.int8), "nf4", TypeError, "x must be.*int8"),
        ([1.0], "nf4", TypeError, "x must be.*list"),
        (np.zeros((4, 24), F32), "nvfp4", ValueError, r"16.*\(4, 24\)"),
        (np.zeros((2, 4, 16), F32), formats.NVFP4("comfyui"), ValueError, r"matrix.*\(2, 4, 16\)"),
        (np.zeros((), F32), "int4", ValueError, "axis"),
        (np.zeros(4, F32), "nf5", ValueError, "format must be.*nf4.*nf5"),
        (np.zeros(4, F32), formats.NF4, TypeError, r"NF4\(\)"),
        (np.zeros(4, F32), None, TypeError, "format must be"),
    ],
)
def test_bad_arguments(x, format, error, message):
    with pytest.raises(error, match=message):
        cuquant.quantize(x, format)


@pytest.mark.devices("sm_90", "gpu")
def test_device_data_is_not_fetched_unasked(device):
    with pytest.raises(ValueError, match=r"x must be on the host.*cuda:0"):
        cuquant.quantize(device.put(np.zeros(64, F32)), "nf4")
