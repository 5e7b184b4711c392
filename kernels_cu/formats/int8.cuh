// Int8: value = signed byte * the scale of its tile. A rotated weight comes out still rotated.
// LLM.int8: value = (signed byte * the largest magnitude of its row) * (1 / 127), rounded after each step.
#pragma once
#include "formats/kinds.cuh"
#include "formats/scaled_bytes.cuh"

struct ScaledTo127 {
    f32 largest;

    DEVICE f32 apply(f32 code, int) const { return exact_mul(exact_mul(code, largest), 1.0f / 127); }
};

template <class Scales> using Int8 = ScaledBytes<SignedBytes, Scales>;
template <class Scales> using LLMInt8 = ScaledBytes<SignedBytes, Scales, ScaledTo127>;
