// Sums across the lanes of a warp.
#pragma once
#include "core/floats.cuh"

// Every lane gets the sum over its group of LANES neighbours. The whole warp must call this together.
template <int LANES> DEVICE f32 sum_over_lanes(f32 value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = exact_add(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}
