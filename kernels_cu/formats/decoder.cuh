// What a decoder is. Each weight format is one struct, passed to a kernel by value, with:
//
//   Kind                     how its codes become numbers (kinds.cuh)
//   Shared, prepare(shared)  its tables in shared memory; all threads fill them, then synchronise.
//                            `shared.kind` is the kind's own part
//   Loaded<N>, load<N>(at)   the stored bytes of N adjacent weights, untouched, so that a kernel can
//                            have many loads in flight
//   arrange(loaded, shared)  those bytes as a Run: codes and a scale
//
// N is 1, 4 or 8. A run starts at a multiple of N; the format's Python class says whether runs of more
// than one weight are possible for a given shape. Arrays are contiguous and 16-byte aligned.
#pragma once
#include "core/vectors.cuh"

// One place in a weight, both ways. The compiler drops whichever a decoder does not read.
struct At {
    i64 index, row, column;
};

template <int N, int BITS> using Codes = Bytes<ceil_div(N * BITS, 8)>;

template <int N, int BITS> struct Run {
    Codes<N, BITS> codes;
    f32 scale;
};

struct Nothing {};

// The codes from the `index`th on. A lone code at an odd index is moved to where an even one lies.
template <int N, int BITS, bool HIGH_FIRST> DEVICE Codes<N, BITS> load_codes(const u8* data, u64 index) {
    auto codes = load_bytes<ceil_div(N * BITS, 8)>(data + index / (8 / BITS));
    if constexpr (N == 1 && BITS == 4) {
        if (index % 2) codes.word[0] = HIGH_FIRST ? codes.word[0] << 4 : codes.word[0] >> 4;
    }
    return codes;
}

template <int N, class Decoder>
DEVICE void decode(const Decoder& decoder, const typename Decoder::template Loaded<N>& loaded,
                   const typename Decoder::Shared& shared, f32 (&values)[N]) {
    Decoder::Kind::to_floats(decoder.arrange(loaded, shared), shared.kind, values);
}
