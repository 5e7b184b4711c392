// The operands that the matmul kernels share. Each computes result = x times the transposed weight.
#pragma once
#include "core/floats.cuh"

template <class X> struct Activations {
    const X* data;
    i64 stride;  // between tokens, in values
};

template <class Out, class Bias> struct Result {
    Out* data;         // (tokens, rows), contiguous
    const Bias* bias;  // may be null
    i64 tokens, rows;

    DEVICE void store(i64 token, i64 row, f32 sum) const {
        if (bias) sum = exact_add(sum, to_float(bias[row]));
        data[token * rows + row] = from_float<Out>(sum);
    }
};
