// Activation functions, in float32. Each passes a NaN on.
#pragma once
#include "core/floats.cuh"

// x / (1 + exp(-z)). Of the two equal forms, it takes the one whose exponential cannot overflow.
DEVICE f32 times_sigmoid(f32 x, f32 z) {
    const f32 small = expf(-fabsf(z));
    return exact_div(z < 0 ? exact_mul(x, small) : x, 1 + small);
}

struct Identity {
    static DEVICE f32 of(f32 x) { return x; }
};

struct Relu {
    // By its bits, because a comparison would flush a subnormal.
    static DEVICE f32 of(f32 x) { return __float_as_uint(x) - 0x80000000u <= 0x7f800000u ? 0 : x; }
};

struct Silu {
    static DEVICE f32 of(f32 x) { return times_sigmoid(x, x); }
};

// 1 + erf(z) would cancel for negative z, where erfc(-z) does not.
struct Gelu {
    static DEVICE f32 of(f32 x) { return exact_mul(x, 0.5f * erfcf(-0.70710678f * x)); }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
struct GeluTanh {
    static DEVICE f32 of(f32 x) { return times_sigmoid(x, 1.5957691f * x * (1 + 0.044715f * x * x)); }
};

struct SwiGLU {
    static DEVICE f32 of(f32 gate, f32 up) { return exact_mul(Silu::of(gate), up); }
};
