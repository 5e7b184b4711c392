// Brings the tensor-core matmul's operands from global memory into its stages.
#pragma once
#include "core/early_start.cuh"
#include "core/tensor_cores.cuh"
#include "ops/matmul.cuh"
#include "ops/matmul_tiling.cuh"

// Asks L2 for the start of the block's rows and for their scales, while the kernel before may still run.
template <class Tile, class Decoder>
DEVICE void prefetch_weights(const Decoder& decoder, const Share<Tile>& share, u32 row_bytes) {
    const u32 size = min(row_bytes, (share.end - share.begin) / 2);
    if (size == 0) return;
    // A warp issues its lanes' requests one after another, so the rows are dealt out across the warps.
    const u32 row = threadIdx.x % WARP * (Tile::THREADS / WARP) + threadIdx.x / WARP;
    if (row < share.rows) {
        prefetch_range(decoder.codes_of(share.first_row + row) + share.begin / 2, size);
    }
    if (threadIdx.x < share.rows) {
        prefetch_sector(decoder.scales_of(share.first_row + threadIdx.x) + Decoder::group_of(share.begin));
    }
}

// This thread's copies into a stage. Columns past the end become zeros.
template <class Tile, class Decoder, class X> struct StageLoader {
    using Layout = StageLayout<Tile, Decoder>;
    // Codes come from DRAM, which likes long reads, so a warp takes whole stretches of a row. Activations
    // come from L2, so a thread stays with one token, and its copies share an address and a condition.
    static constexpr int ROWS_AT_ONCE = Tile::THREADS / Tile::ROW_CHUNKS;
    static constexpr int TOKEN_THREADS = Tile::THREADS / Tile::TOKENS;
    static constexpr int TOKEN_LANES = TOKEN_THREADS >= 32 ? 32 : TOKEN_THREADS >= 16 ? 16 : 8;
    static constexpr int TOKENS_AT_ONCE = Tile::THREADS / TOKEN_LANES;
    static constexpr int TOKEN_PASSES = ceil_div(Tile::TOKENS, TOKENS_AT_ONCE);
    static constexpr int PASS_COPIES = Tile::TOKEN_CHUNKS / TOKEN_LANES;
    static constexpr int CODE_COPIES = Tile::ROWS / ROWS_AT_ONCE;
    static constexpr int SCALE_COPIES = ceil_div(Tile::ROWS * Layout::SCALE_WORDS, Tile::THREADS);
    static constexpr int COPIES = CODE_COPIES + SCALE_COPIES + TOKEN_PASSES * PASS_COPIES;

    u32 column, end;                // of the stage being filled, and of the block's share
    u32 code_column, token_column;  // within a stage
    i32 tokens_from_first;          // how many exist, counting from the first that this thread copies
    const u8* code_source[CODE_COPIES];
    const X* token_source[TOKEN_PASSES];
    const u8* scales;  // the block's own
    u32 scale_bytes, scale_source[SCALE_COPIES];
    u32 code_target[CODE_COPIES], scale_target[SCALE_COPIES], token_target[TOKEN_PASSES];

    DEVICE StageLoader(const Decoder& decoder, Activations<X> x, const Share<Tile>& share)
        : column(share.begin), end(share.end) {
        const u32 row_chunk = threadIdx.x % Tile::ROW_CHUNKS, token_chunk = threadIdx.x % TOKEN_LANES;
        code_column = kept(row_chunk * CHUNK_CODES);
        token_column = kept(token_chunk * CHUNK_VALUES);
        tokens_from_first = kept(share.tokens - threadIdx.x / TOKEN_LANES);
#pragma unroll
        for (int i = 0; i < CODE_COPIES; ++i) {
            // Rows past the end repeat the last one, and are not stored.
            const u32 row = threadIdx.x / Tile::ROW_CHUNKS + i * ROWS_AT_ONCE;
            code_source[i] = kept(decoder.codes_of(share.first_row + min(row, share.rows - 1)) + row_chunk * CHUNK);
            code_target[i] = kept(Layout::code(row, row_chunk));
        }
        const u32 row_scale_bytes = decoder.row_scales * Layout::SCALE_SIZE;
        scales = reinterpret_cast<const u8*>(decoder.scales_of(share.first_row));
        scale_bytes = kept(share.rows * row_scale_bytes);
#pragma unroll
        for (int i = 0; i < SCALE_COPIES; ++i) {
            const u32 copy = threadIdx.x + i * Tile::THREADS;
            const u32 row = copy / Layout::SCALE_WORDS, word = copy % Layout::SCALE_WORDS;
            scale_source[i] = kept(row * row_scale_bytes + 4 * word);
            scale_target[i] = kept(Layout::scale_word(row, word));
        }
#pragma unroll
        for (int i = 0; i < TOKEN_PASSES; ++i) {
            const u32 token = threadIdx.x / TOKEN_LANES + i * TOKENS_AT_ONCE;
            token_source[i] = kept(x.data + (share.first_token + token) * x.stride + token_column);
            token_target[i] = kept(Layout::activation(token, token_chunk));
        }
    }

    // Starts the `part`th of `parts` shares of the copies.
    DEVICE void start(u32 stage, int part = 0, int parts = 1) const {
        const bool exists = column < end;
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            if (copy * parts / COPIES != part) continue;
            if (copy < CODE_COPIES) {
                copy_async_if(exists, stage + code_target[copy], code_source[copy] + column / 2,
                              column + code_column < end);
            } else if (const int i = copy - CODE_COPIES; i < SCALE_COPIES) {
                const u32 from = (scale_source[i] + Decoder::group_of(column) * Layout::SCALE_SIZE) & ~3u;
                const bool is_mine = threadIdx.x + i * Tile::THREADS < Tile::ROWS * Layout::SCALE_WORDS;
                copy_word_async_if(exists && is_mine, stage + scale_target[i], scales + from,
                                   min(max(i32(scale_bytes - from), 0), 4));
            } else {
                const int pass = (i - SCALE_COPIES) / PASS_COPIES;
                const int chunk = (i - SCALE_COPIES) % PASS_COPIES * TOKEN_LANES;
                copy_async_if(exists && pass * TOKENS_AT_ONCE < tokens_from_first,
                              stage + token_target[pass] + chunk * CHUNK,
                              token_source[pass] + column + chunk * CHUNK_VALUES,
                              chunk * CHUNK_VALUES < i32(end - column - token_column));
            }
        }
    }

    // A stage past the end commits an empty group, which keeps the count of pending groups steady.
    DEVICE void commit() {
        commit_copies();
        column += Tile::COLUMNS;
    }
};
