// The feed for any decoder with runs of 8: loads straight to registers, decodes, and rounds each weight once.
#pragma once
#include "feeds/feed.cuh"
#include "formats/dense.cuh"

template <class Tile, class X, class Decoder, int> struct DecodedFeed : Feed<Tile, Decoder> {
    using Base = Feed<Tile, Decoder>;
    using Order = Eights;
    using Loaded = typename Decoder::template Loaded<8>;
    static constexpr bool IS_READY = is_same<Decoder, Dense<X>>;
    static constexpr int SPAN = is_same<X, f16> && !IS_READY ? STEP : 0;  // float16 needs help with the range
    // If registers allow, each load is issued a step before its use.
    static constexpr bool LOOKS_AHEAD = sizeof(Loaded) * Tile::OCTETS <= (IS_READY ? 64 : 32);
    static constexpr bool REREADS_TOKENS = Tile::TOKEN_TILES >= (sizeof(Loaded) > 32 ? 2 : 4) && !IS_READY;

    i64 rows[Tile::OCTETS];
    Loaded loaded[Tile::OCTETS][4];
    u32 column;

    DEVICE DecodedFeed(const typename Base::Context& context) : Base(context) {
#pragma unroll
        for (int octet = 0; octet < Tile::OCTETS; ++octet) rows[octet] = this->share.row(Base::local_row(octet));
    }

    // Runs past the end, whose activations are zeros, repeat the block's last.
    DEVICE void load(int octet, u32 step_column) {
#pragma unroll
        for (int chunk = 0; chunk < 4; ++chunk) {
            const u32 k = min(step_column + 32 * chunk + 8 * Tile::member(), max(this->share.end, 8u) - 8);
            loaded[octet][chunk] =
                this->decoder.template load<8>({rows[octet] * this->share.depth + k, rows[octet], k});
        }
    }

    DEVICE void fetch(u32 first_column) {
#pragma unroll
        for (int octet = 0; octet < Tile::OCTETS * LOOKS_AHEAD; ++octet) load(octet, first_column);
    }

    DEVICE void open(u32, u32 step_column) { column = step_column; }

    DEVICE void decode(int octet, RowStep<SPAN>& row) {
        // Without this fence, loads as large as a `g_idx` makes them spill on sm_120. With it they spill elsewhere.
        if constexpr (sizeof(Loaded) > 32 && __CUDA_ARCH__ >= 1000) __syncwarp();
        if constexpr (!LOOKS_AHEAD) load(octet, kept(column));  // so that rows share no registers
        if constexpr (IS_READY) {
#pragma unroll
            for (int i = 0; i < STEP_PAIRS; ++i) row.pairs[0][i] = loaded[octet][i / 4].bytes.word[i % 4];
        } else {
            f32 values[4][8];
#pragma unroll
            for (int chunk = 0; chunk < 4; ++chunk) {
                ::decode(this->decoder, loaded[octet][chunk], this->shared, values[chunk]);
            }
            if constexpr (SPAN) row.scales[0][0] = bring_into_range(values);
#pragma unroll
            for (int i = 0; i < STEP_PAIRS; ++i) {
                row.pairs[0][i] = pair_from_floats<X>(values[i / 4][i % 4 * 2], values[i / 4][i % 4 * 2 + 1]);
            }
        }
        if constexpr (LOOKS_AHEAD) load(octet, column + Tile::COLUMNS);
    }

    static DEVICE f32 bring_into_range(f32 (&values)[4][8]) {
        f32 largest = 0;
#pragma unroll
        for (int i = 0; i < 32; ++i) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
        largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, 1));
        const Float16Range range(fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, 2)));
#pragma unroll
        for (int i = 0; i < 32; ++i) values[i / 8][i % 8] = exact_mul(values[i / 8][i % 8], range.into);
        return range.back;
    }
};
