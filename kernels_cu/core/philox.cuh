// Philox4x32-10 (Salmon et al., 2011): random bits as a function of a counter and a key, with no state.
#pragma once
#include "core/types.cuh"

// The first of its four words.
DEVICE u32 philox(u32 a, u32 b, u32 c, u32 d, u64 key) {
    u32 low_key = u32(key), high_key = u32(key >> 32);
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const u64 first = u64(a) * 0xd2511f53u, second = u64(c) * 0xcd9e8d57u;
        a = u32(second >> 32) ^ b ^ low_key, b = u32(second);
        c = u32(first >> 32) ^ d ^ high_key, d = u32(first);
        low_key += 0x9e3779b9u, high_key += 0xbb67ae85u;
    }
    return a;
}
