"""Launches that are planned once for each layout of their arrays. After that, a call fills in only the addresses."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuquant._runtime import backend, kernels
from cuquant._runtime.arguments import Argument, Constants, Pointer, Struct
from cuquant._runtime.array import VECTOR_BYTES, Array
from cuquant._runtime.backend import Backend
from cuquant._runtime.kernels import Bound, Launch

Operands: TypeAlias = Sequence[Array | None]

_MOST_KEPT = 4096
_UNPLANNED = object()
_SPACING = 1 << 48  # between the stand-ins' addresses: more than any array spans


class _Template(NamedTuple):
    launch: Bound
    addresses: tuple[tuple[int, int, int], ...]  # a parameter's position, its operand's, and the offset into that

    def filled(self, operands: Operands) -> Bound:
        kernel, geometry, template = self.launch
        values = template.copy()
        for position, operand, offset in self.addresses:
            values[position] = kernels.address(operands[operand].pointer + offset)  # type: ignore[union-attr]
        return Bound(kernel, geometry, values)


_templates: weakref.WeakKeyDictionary[Backend, dict[Hashable, _Template | None]] = weakref.WeakKeyDictionary()


def _parameters(arguments: Sequence[Argument]) -> Iterator[Pointer | np.generic]:
    for argument in arguments:
        if isinstance(argument, Struct):
            yield from _parameters(argument.fields)
        elif not isinstance(argument, Constants):
            yield argument


def _stand_in(index: int, array: Array | None) -> Array | None:
    """Its address tells which operand it is, even if two operands are one array."""
    if array is None or array.host is not None:
        return array
    return dataclasses.replace(array, pointer=(index + 1) * _SPACING + array.pointer % VECTOR_BYTES)


def _template(launch: Launch, stand_ins: Operands, device: int) -> _Template:
    addresses = []
    for position, parameter in enumerate(_parameters(launch.arguments)):
        if isinstance(parameter, Pointer) and parameter.address:
            index = round(parameter.address / _SPACING) - 1
            operand = stand_ins[index] if index >= 0 else None
            assert operand is not None, "a prepared launch may point only into its operands"
            addresses.append((position, index, parameter.address - operand.pointer))
    return _Template(kernels.bound(launch, backend.active().device_info(device)), tuple(addresses))


def prepared(
    options: Hashable, operands: Operands, device: int, plan: Callable[[Operands], Launch | None]
) -> Bound | None:
    """What `plan(operands)` gives. It is asked once for each layout, with stand-ins that must not be read.

    The plan may depend on nothing but the card, `options`, the values of the operands on the host, and the others'
    shapes, strides, dtypes and alignments up to `VECTOR_BYTES`.
    """
    parts: list[Hashable] = [options, device]
    for array in operands:
        if array is None:
            parts.append(None)
        else:
            place = array.pointer % VECTOR_BYTES if array.host is None else (array.host.dtype, array.host.tobytes())
            parts.append((array.shape, array.strides, array.dtype, place))
    key, active = tuple(parts), backend.active()
    # Each step on the dictionaries is atomic, and a race costs only a second planning.
    templates = _templates.get(active) or _templates.setdefault(active, {})
    template: Any = templates.get(key, _UNPLANNED)
    if template is _UNPLANNED:
        if len(templates) >= _MOST_KEPT:
            templates.clear()
        stand_ins = [_stand_in(*each) for each in enumerate(operands)]
        launch = plan(stand_ins)
        template = templates[key] = None if launch is None else _template(launch, stand_ins, device)
    return None if template is None else template.filled(operands)
