"""Importing this module compiles the core kernels for the current device.

It raises an ImportError that says what to install if there is no usable GPU. It is optional: without it,
each kernel is compiled when it is first needed.
"""

from cuquant import precompile as _precompile

_precompile()
