"""How arrays come in: host oddities, the two exchange protocols, devices and streams."""

import numpy as np
import pytest

import cuquant
from tests.emulator import emulated_gpu
from tests.support import reference
from tests.support.calls import CALLS
from tests.support.compare import BF16, F32, assert_rounds_from
from tests.support.foreign import BothProtocols, DLPackOnly, InterfaceOnly
from tests.support.layouts import HOST_ODDITIES
from tests.support.samples import normal

on_cuda = pytest.mark.devices("sm_90", "gpu")


@pytest.fixture(params=CALLS)
def call(request, rng):
    return CALLS[request.param](rng)


@pytest.fixture
def gpu():
    with emulated_gpu(devices=2) as gpu:
        yield gpu


@pytest.mark.parametrize("convert", [HOST_ODDITIES["subclassed"], DLPackOnly])
def test_host_inputs_give_plain_arrays(call, convert):
    result = call.op(*map(convert, call.arrays))
    assert type(result) is np.ndarray
    call.check(result)


def test_a_masked_array_is_refused(call):
    class Derived(np.ma.MaskedArray):
        pass

    for kind in (np.ma.MaskedArray, Derived):
        with pytest.raises(ValueError, match="masked"):
            call.op(kind(call.arrays[0]), *call.arrays[1:])


def test_the_host_path_ignores_numpys_error_settings(call):
    with np.errstate(all="raise"):
        call.check(call.op(*call.arrays, dtype="float16"), np.dtype(np.float16))


@on_cuda
@pytest.mark.parametrize("foreign", [InterfaceOnly, DLPackOnly, BothProtocols])
@pytest.mark.parametrize("layout", ["packed", "strided"])
def test_another_librarys_device_arrays(device, call, foreign, layout):
    inputs = [foreign(device.put(array, layout)) for array in call.arrays]
    call.check(device.get(call.op(*inputs)))
    out = device.out(call.exact.shape, F32, layout)
    wrapped = foreign(out)
    assert call.op(*inputs, out=wrapped) is wrapped
    call.check(device.get(out))


@on_cuda
@pytest.mark.parametrize("foreign", [InterfaceOnly, DLPackOnly])
def test_bfloat16_is_never_read_as_float16(device, rng, foreign):
    x, table = normal(rng, (3, 2, 16), BF16), reference.rope_table(3, 16)
    result = cuquant.rope(foreign(device.put(x)), device.put(table))
    assert_rounds_from(device.get(result), *reference.norm_rope(x, table), BF16)


@on_cuda
def test_an_interface_at_an_address_that_splits_its_elements(device, rng):
    call = CALLS["rope"](rng)
    x, table = call.arrays
    raw = device.put(np.frombuffer(b"\0" + x.tobytes(), np.uint8))[1:]
    odd = InterfaceOnly(raw, shape=x.shape, typestr="<f4", strides=None)
    call.check(device.get(cuquant.rope(odd, device.put(table))))


@on_cuda
def test_an_empty_interface_has_a_null_pointer(device):
    empty = InterfaceOnly(device.put(np.empty((0, 4), F32)), data=(0, False))
    assert cuquant.rope_table(empty).shape == (2, 0, 4)
    device.assert_launched()


@on_cuda
def test_interfaces_that_cannot_be_used(device):
    angles, out = device.put(np.zeros((3, 4), F32)), device.out((2, 3, 4), F32)
    with pytest.raises(ValueError, match="angles is a masked array"):
        cuquant.rope_table(InterfaceOnly(angles, mask=angles))
    with pytest.raises(TypeError, match="angles must have native byte order"):
        cuquant.rope_table(InterfaceOnly(angles, typestr=">f4"))
    for address in (np.zeros((3, 4), F32).ctypes.data, 0):
        with pytest.raises(ValueError, match="angles's __cuda_array_interface__ must point to memory that a device"):
            cuquant.rope_table(InterfaceOnly(angles, data=(address, False)))
    pointer, _ = out.__cuda_array_interface__["data"]
    with pytest.raises(ValueError, match="out must be writable"):
        cuquant.rope_table(angles, out=InterfaceOnly(out, data=(pointer, True)))
    device.assert_launched()


def test_dlpack_from_another_kind_of_device_is_refused():
    array = DLPackOnly(np.zeros((3, 4), F32))
    array.__dlpack_device__ = lambda: (10, 0)  # ROCm
    with pytest.raises(ValueError, match="angles must be on the CPU or a CUDA device"):
        cuquant.rope_table(array)


@pytest.mark.parametrize(
    "foreign", [lambda array: array, InterfaceOnly, DLPackOnly], ids=["own", "interface", "dlpack"]
)
def test_a_call_runs_where_its_arrays_are(gpu, call, foreign):
    call.op(*map(gpu.asarray, call.arrays))  # loads the kernel on the first device
    gpu.launches.clear()
    result = call.op(*(foreign(gpu.asarray(array[::-1], device=1)[::-1]) for array in call.arrays))
    call.check(result.get())
    assert (result.device, {launch.device for launch in gpu.launches}, gpu.current_device()) == (1, {1}, 0)


def test_every_launch_is_on_the_callers_stream(gpu, call):
    inputs = [gpu.asarray(array[::-1])[::-1] for array in call.arrays]
    with gpu.stream(77):
        call.op(*inputs, out=gpu.zeros(call.exact.shape)[::-1])
    assert {launch.stream for launch in gpu.launches} == {77}
    assert gpu.stream_orderings == []


def orderings(gpu):
    return [(ordering.first, ordering.then) for ordering in gpu.stream_orderings]


def test_the_first_array_may_name_the_stream(gpu, rng):
    """The result is allocated for the current stream, so that one is ordered before and after."""
    with gpu.stream(77):
        cuquant.rope_table(InterfaceOnly(gpu.asarray(normal(rng, (3, 4))), stream=55))
    assert [launch.stream for launch in gpu.launches] == [55]
    assert orderings(gpu) == [(77, 55), (55, 77)]


@pytest.mark.parametrize(("named", "expected"), [(55, [(55, 77), (77, 55)]), (77, []), (None, [])])
def test_another_arrays_stream_is_ordered_before_and_after(gpu, rng, named, expected):
    x, table = map(gpu.asarray, CALLS["rope"](rng).arrays)
    with gpu.stream(77):
        cuquant.rope(x, InterfaceOnly(table, stream=named))
    assert [launch.stream for launch in gpu.launches] == [77]
    assert orderings(gpu) == expected


@pytest.mark.parametrize("foreign", [InterfaceOnly, BothProtocols])
def test_the_stream_of_out_waits_for_the_result(gpu, rng, foreign):
    with gpu.stream(77):
        cuquant.rope_table(gpu.asarray(normal(rng, (3, 4))), out=foreign(gpu.zeros((2, 3, 4)), stream=55))
    assert orderings(gpu)[-1:] == [(77, 55)]


def test_the_dlpack_handshake_gets_the_callers_stream(gpu, rng):
    angles, asked = gpu.asarray(normal(rng, (3, 4))), []
    foreign = DLPackOnly(angles)
    foreign.__dlpack__ = lambda stream, **options: asked.append(stream) or angles.__dlpack__(stream=stream)
    with gpu.stream(77):
        cuquant.rope_table(foreign)
    assert asked == [launch.stream for launch in gpu.launches] == [77]
