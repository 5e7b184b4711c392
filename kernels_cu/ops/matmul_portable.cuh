// result[token, row] = sum over k of x[token, k] * weight[row, k], in float32, for any decoder and card.
//
// A warp owns ROWS weight rows and TOKENS tokens. Its lanes stride along k, RUN values at a time, and
// add their sums by shuffles. RUN divides k; if it is more than 1, x's rows are 16-byte aligned.
#pragma once
#include "core/divisor.cuh"
#include "core/early_start.cuh"
#include "core/reductions.cuh"
#include "formats/decoder.cuh"
#include "ops/matmul.cuh"

template <int RUN, int ROWS, int TOKENS, class Decoder, class X, class Result>
DEVICE void matmul_portable(Decoder decoder, Activations<X> x, Result result, i32 depth, Divisor token_blocks) {
    __shared__ typename Decoder::Shared shared;
    await_earlier_kernels();
    decoder.prepare(shared);
    __syncthreads();

    const Division block = token_blocks.divide(blockIdx.x);
    const int lane = threadIdx.x % WARP;
    const i64 first_row = (block.quotient * (blockDim.x / WARP) + threadIdx.x / WARP) * ROWS;
    const i64 first_token = block.remainder * TOKENS;
    if (first_row >= result.rows) return;

    // Rows and tokens past the end repeat the last one, and are not stored.
    f32 sums[ROWS][TOKENS] = {};
#pragma unroll(TOKENS == 1 ? 4 : 1)
    for (u32 k = lane * RUN; k < depth; k += WARP * RUN) {
        f32 weights[ROWS][RUN];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const i64 row = min(first_row + r, result.rows - 1);
            decode(decoder, decoder.template load<RUN>({row * depth + k, row, k}), shared, weights[r]);
        }
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            const auto values = load_vector<RUN>(x.data + min(first_token + t, result.tokens - 1) * x.stride + k);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
#pragma unroll
                for (int i = 0; i < RUN; ++i) sums[r][t] = exact_fma(values[i], weights[r][i], sums[r][t]);
            }
        }
    }

    static_assert(ROWS * TOKENS <= WARP, "each lane stores at most one sum");
    f32 own_sum = 0;
#pragma unroll
    for (int i = 0; i < ROWS * TOKENS; ++i) {
        const f32 sum = sum_over_lanes<WARP>(sums[i % ROWS][i / ROWS]);
        if (lane == i) own_sum = sum;
    }
    const i64 token = first_token + lane / ROWS, row = first_row + lane % ROWS;
    if (lane < ROWS * TOKENS && token < result.tokens && row < result.rows) result.store(token, row, own_sum);
}
