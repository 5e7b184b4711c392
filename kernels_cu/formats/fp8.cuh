// FP8: value = E4M3 or E5M2 code * the scale of its tile.
#pragma once
#include "formats/scaled_bytes.cuh"
#include "formats/small_floats.cuh"

template <class Type, class Scales> using FP8 = ScaledBytes<SmallFloats<Type>, Scales>;
