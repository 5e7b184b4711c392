"""Which way a product is computed on a device."""

from __future__ import annotations

import math
from typing import Protocol

from cuquant._ops.matmul import portable, streaming
from cuquant._ops.matmul.product import Product
from cuquant._runtime.backend import DeviceInfo
from cuquant._runtime.call import Call
from cuquant._runtime.kernels import Launch


class Route(Protocol):
    """A module that computes a product in one launch."""

    def takes(self, info: DeviceInfo, product: Product) -> bool: ...

    def batch_size(self, info: DeviceInfo, product: Product) -> int:
        """The most slots that a block takes."""

    def plan(self, info: DeviceInfo, product: Product) -> Launch: ...


# The first line that covers the token count, and whose route takes the product, is used.
_ROUTES: tuple[tuple[float, Route], ...] = (
    (math.inf, streaming),
    (math.inf, portable),
)


def route_of(info: DeviceInfo, product: Product) -> Route:
    return next(route for most, route in _ROUTES if product.typical_slots <= most and route.takes(info, product))


def multiply_on_device(call: Call, product: Product) -> None:
    call.launch(route_of(call.info, product).plan(call.info, product))
