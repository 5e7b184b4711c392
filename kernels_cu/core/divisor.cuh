// Division by a number known only at launch, as a multiplication: the GPU has no integer divider.
#pragma once
#include "core/types.cuh"

struct Division {
    i64 quotient, remainder;
};

// shift = ceil(log2 value) and magic = ceil(2^(63 + shift) / value), exact for any 0 <= n < 2^63.
struct Divisor {
    i64 value;
    u64 magic;
    u32 shift;

    DEVICE Division divide(i64 n) const {
        const i64 quotient = __umul64hi(u64(n) * 2, magic) >> shift;
        return {quotient, n - quotient * value};
    }
};
