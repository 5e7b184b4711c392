// result[token, row] = sum over groups g of scale[row, g] * (x[token, g] . codes[row, g]), on tensor cores.
//
// With few tokens the time goes to reading the weights, so the kernel is a pipeline that keeps memory
// busy: `cp.async` brings the packed rows, as they are stored, and the matching activations through
// several stages of shared memory. Codes are the 16-row A operand and tokens the 8-wide B operand, so one
// token costs as much as eight. The codes are exact in 16 bits and the scales apply to float32 sums, so
// no weight is ever rounded.
//
// A block owns ROWS rows and TOKENS tokens. Its warps form a ROW_WARPS by K_WARPS grid, and a cluster of
// SPLIT blocks may divide k further. Their partial sums are added in a fixed order.
//
// Needs sm_80, 16-bit activations with 16-byte aligned rows, and a depth that is a multiple of 32.
#pragma once
#include "core/cluster.cuh"
#include "core/early_start.cuh"
#include "formats/decoder.cuh"
#include "ops/matmul.cuh"

constexpr int CHUNK = 16;          // bytes in one asynchronous copy
constexpr int CHUNK_CODES = 32;    // 4-bit codes in a chunk
constexpr int CHUNK_VALUES = 8;    // activations in a chunk
constexpr int STEP = 128;          // columns that a warp multiplies at a time

template <int ROW_WARPS_, int ROW_TILES_, int K_WARPS_, int STEPS_, int TOKEN_TILES_, int STAGES_, int SPLIT_>
struct Tiling {
    static constexpr int ROW_WARPS = ROW_WARPS_, K_WARPS = K_WARPS_, STAGES = STAGES_, SPLIT = SPLIT_;
    // A warp's share of one stage: tiles of 16 rows, tiles of 8 tokens, and steps along k.
    static constexpr int ROW_TILES = ROW_TILES_, TOKEN_TILES = TOKEN_TILES_, STEPS = STEPS_;

    static constexpr int THREADS = WARP * ROW_WARPS * K_WARPS;
    static constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS;
    static constexpr int TOKENS = 8 * TOKEN_TILES;
    static constexpr int COLUMNS = STEP * STEPS * K_WARPS;  // in a stage
    static constexpr int ROW_CHUNKS = COLUMNS / CHUNK_CODES;
    static constexpr int TOKEN_CHUNKS = COLUMNS / CHUNK_VALUES;
    static constexpr int CODE_BYTES = ROWS * ROW_CHUNKS * CHUNK;

    static_assert(ROW_CHUNKS % 8 == 0, "the swizzle permutes eight chunks");
    static_assert(THREADS % TOKEN_CHUNKS == 0, "a thread copies the same columns of each row");
    static_assert(ROWS % SPLIT == 0, "the blocks of a cluster share out the final sums");

    // A stage holds the codes, then the activations. Chunks are permuted within their rows so that the
    // eight that one phase of a read fetches lie in different banks: `ldmatrix` takes one from each of
    // eight rows, and a 16-byte load four from each of two tokens.
    static DEVICE u32 code_offset(u32 row, u32 chunk) { return (row * ROW_CHUNKS + (chunk ^ row % 8)) * CHUNK; }
    static DEVICE u32 token_offset(u32 token, u32 chunk) {
        return CODE_BYTES + (token * TOKEN_CHUNKS + (chunk ^ token % 2 * 4)) * CHUNK;
    }
};

// The part of the product that falls to this block.
template <class Tile> struct Share {
    i64 first_row, first_token;
    u32 rows, tokens;  // those that exist
    u32 rank;          // in the cluster
    u32 begin, end;    // columns

    DEVICE Share(i64 all_rows, i64 all_tokens, u32 depth, u32 token_blocks) {
        // Neighbouring blocks take the same rows, so that many tokens still read them from DRAM once.
        const u32 cluster = blockIdx.x / Tile::SPLIT;
        first_row = i64(cluster / token_blocks) * Tile::ROWS;
        first_token = i64(cluster % token_blocks) * Tile::TOKENS;
        rows = min(all_rows - first_row, i64(Tile::ROWS));
        tokens = min(all_tokens - first_token, i64(Tile::TOKENS));
        rank = blockIdx.x % Tile::SPLIT;
        const u32 stages = (depth + Tile::COLUMNS - 1) / Tile::COLUMNS;
        begin = stages * rank / Tile::SPLIT * Tile::COLUMNS;
        end = min(stages * (rank + 1) / Tile::SPLIT * Tile::COLUMNS, depth);
    }

    // Rows past the end repeat the last one, and are not stored.
    DEVICE i64 row(u32 local) const { return first_row + min(local, rows - 1); }
    DEVICE u32 stage_bytes() const { return Tile::CODE_BYTES + tokens * Tile::TOKEN_CHUNKS * CHUNK; }
};

// Asks L2 for the block's scales and the start of its rows, while the kernel before may still be running.
template <class Tile, class Decoder>
DEVICE void prefetch_weights(const Decoder& decoder, const Share<Tile>& share, u32 row_bytes) {
    const u32 size = min(row_bytes, (share.end - share.begin) / 2);
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    for (u32 row = lane * (Tile::THREADS / WARP) + warp; row < share.rows && size > 0; row += Tile::THREADS) {
        prefetch_range(decoder.codes_of(share.first_row + row) + share.begin / 2, size);
    }
    constexpr int SECTOR_SCALES = 32 / sizeof(typename Decoder::Scale);
    const auto* end = decoder.scales_of(share.first_row + share.rows);
    const auto* scale = decoder.scales_of(share.first_row) + (share.rank * Tile::THREADS + threadIdx.x) * SECTOR_SCALES;
#pragma unroll 1
    for (; scale < end; scale += Tile::SPLIT * Tile::THREADS * SECTOR_SCALES) prefetch_sector(scale);
}

// This thread's copies into a stage.
template <class Tile, class X> struct StageLoader {
    static constexpr int ROWS_AT_ONCE = Tile::THREADS / Tile::ROW_CHUNKS;
    static constexpr int TOKENS_AT_ONCE = Tile::THREADS / Tile::TOKEN_CHUNKS;
    static constexpr int CODE_COPIES = Tile::ROWS / ROWS_AT_ONCE;
    static constexpr int TOKEN_COPIES = ceil_div(Tile::TOKENS, TOKENS_AT_ONCE);

    // The sources are those of the next stage to start.
    const u8* code_source[CODE_COPIES];
    const X* token_source[TOKEN_COPIES];
    u32 code_target[CODE_COPIES], token_target[TOKEN_COPIES];
    i32 code_column, token_column;  // within a stage
    i32 tokens_from_first;          // how many exist, counting from the first that this thread copies
    i32 columns_left;

    template <class Decoder>
    DEVICE StageLoader(const Decoder& decoder, Activations<X> x, const Share<Tile>& share) {
        const u32 row = threadIdx.x / Tile::ROW_CHUNKS, row_chunk = threadIdx.x % Tile::ROW_CHUNKS;
        const u32 token = threadIdx.x / Tile::TOKEN_CHUNKS, token_chunk = threadIdx.x % Tile::TOKEN_CHUNKS;
        code_column = kept(row_chunk * CHUNK_CODES);
        token_column = kept(token_chunk * CHUNK_VALUES);
        tokens_from_first = kept(share.tokens - token);
        columns_left = share.end - share.begin;
#pragma unroll
        for (int i = 0; i < CODE_COPIES; ++i) {
            const u32 own_row = row + i * ROWS_AT_ONCE;
            code_source[i] = kept(decoder.codes_of(share.row(own_row)) + share.begin / 2 + row_chunk * CHUNK);
            code_target[i] = kept(Tile::code_offset(own_row, row_chunk));
        }
#pragma unroll
        for (int i = 0; i < TOKEN_COPIES; ++i) {
            const u32 own_token = token + i * TOKENS_AT_ONCE;
            token_source[i] = kept(x.data + (share.first_token + own_token) * x.stride + share.begin + token_column);
            token_target[i] = kept(Tile::token_offset(own_token, token_chunk));
        }
    }

    // Columns past the end become zeros. A stage past the end commits an empty group, to keep the count.
    DEVICE void start_next(u32 stage) {
        if (columns_left > 0) {
#pragma unroll
            for (int i = 0; i < CODE_COPIES; ++i) {
                copy_async(stage + code_target[i], code_source[i], code_column < columns_left);
                code_source[i] += Tile::COLUMNS / 2;
            }
#pragma unroll
            for (int i = 0; i < TOKEN_COPIES; ++i) {
                if (i * TOKENS_AT_ONCE < tokens_from_first) {
                    copy_async(stage + token_target[i], token_source[i], token_column < columns_left);
                }
                token_source[i] += Tile::COLUMNS;
            }
            columns_left -= Tile::COLUMNS;
        }
        commit_copies();
    }
};

// This warp's running sums, and the arithmetic that adds a stage to them.
template <class Tile, class Decoder, class X> struct WarpProduct {
    static constexpr int SPAN_CHUNKS = Decoder::SCALE_SPAN / CHUNK_CODES;
    static constexpr int CHUNKS = Tile::STEPS * STEP / CHUNK_CODES;  // of each row, in a stage
    static constexpr int LANE_ROWS = 2 * Tile::ROW_TILES;            // rows that a lane has sums of

    struct Scales {
        typename Decoder::Scale of[CHUNKS / SPAN_CHUNKS][LANE_ROWS];
    };

    const u32 lane = threadIdx.x % WARP;
    const u32 k_warp = threadIdx.x / WARP % Tile::K_WARPS;
    const u32 first_row = threadIdx.x / WARP / Tile::K_WARPS * Tile::ROW_TILES * 16;
    const u32 first_column = kept(k_warp * CHUNKS * CHUNK_CODES);
    const typename Decoder::Scale* row_scales[LANE_ROWS];
    // Where this lane reads in a stage. The swizzles repeat every 8 rows and every 8 chunks, so all other
    // reads are at fixed distances from these.
    u32 code_read[CHUNKS / 2], token_read[Tile::TOKEN_TILES][2];
    f32 sums[Tile::ROW_TILES][Tile::TOKEN_TILES][4] = {};

    DEVICE WarpProduct(const Decoder& decoder, const Share<Tile>& share) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; ++i) {
            row_scales[i] = kept(decoder.scales_of(share.row(first_row + 8 * i + lane / 4)));
        }
#pragma unroll
        for (int i = 0; i < CHUNKS / 2; ++i) {
            code_read[i] = kept(Tile::code_offset(first_row + lane % 16, k_warp * CHUNKS + 2 * i + lane / 16));
        }
#pragma unroll
        for (int i = 0; i < 2 * Tile::TOKEN_TILES; ++i) {
            const u32 token = min(i / 2 * 8 + lane / 4, share.tokens - 1);
            token_read[i / 2][i % 2] = kept(Tile::token_offset(token, 4 * (k_warp * CHUNKS + i % 2) + lane % 4));
        }
    }

    // Scales skip the pipeline: a row's few bytes are too small and too unaligned for `cp.async`.
    DEVICE Scales load_scales(u32 column, u32 depth) const {
        Scales scales;
#pragma unroll
        for (int span = 0; span < CHUNKS / SPAN_CHUNKS; ++span) {
            const u32 group = Decoder::group_of(min(column + first_column + span * Decoder::SCALE_SPAN, depth - 1));
#pragma unroll
            for (int i = 0; i < LANE_ROWS; ++i) scales.of[span][i] = *in_global_memory(row_scales[i] + group);
        }
        return scales;
    }

    DEVICE void add(u32 stage, const Scales& scales) {
        Bytes<16> codes[Tile::ROW_TILES];
        f32 span_sums[Tile::ROW_TILES][Tile::TOKEN_TILES][4] = {};
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) {
            u32 x[Tile::TOKEN_TILES][4];
#pragma unroll
            for (int t = 0; t < Tile::TOKEN_TILES; ++t) {
                Decoder::Kind::match_order(load_shared(stage + token_read[t][i % 2] + i / 2 * 8 * CHUNK), x[t]);
            }
#pragma unroll
            for (int r = 0; r < Tile::ROW_TILES; ++r) {
                // Two chunks of 16 rows. Each lane gets eight codes of a chunk from each of its two rows.
                if (i % 2 == 0) codes[r] = load_matrices(stage + code_read[i / 2] + 16 * r * Tile::ROW_CHUNKS * CHUNK);
                u32 upper[4], lower[4];
                Decoder::Kind::template to_pairs<X>(codes[r].word[i % 2 * 2], upper);
                Decoder::Kind::template to_pairs<X>(codes[r].word[i % 2 * 2 + 1], lower);
#pragma unroll
                for (int p = 0; p < 4; p += 2) {
#pragma unroll
                    for (int t = 0; t < Tile::TOKEN_TILES; ++t) {
                        multiply_accumulate<X>(span_sums[r][t], upper[p], lower[p], upper[p + 1], lower[p + 1],
                                               x[t][p], x[t][p + 1]);
                    }
                }
                if ((i + 1) % SPAN_CHUNKS == 0) apply_scales(r, span_sums[r], scales.of[i / SPAN_CHUNKS]);
            }
        }
    }

    DEVICE void apply_scales(int r, f32 (&span_sums)[Tile::TOKEN_TILES][4],
                             const typename Decoder::Scale (&scales)[LANE_ROWS]) {
#pragma unroll
        for (int t = 0; t < Tile::TOKEN_TILES; ++t) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sums[r][t][i] = exact_fma(span_sums[t][i], to_float(scales[2 * r + i / 2]), sums[r][t][i]);
                span_sums[t][i] = 0;
            }
        }
    }
};

// Adds the partial sums of the warps and blocks that divided k, and stores them.
template <class Tile, class Product, class Result>
DEVICE void combine_and_store(const Product& product, const Share<Tile>& share, f32* partials, const Result& result) {
    const auto partial = [&](u32 k_warp, u32 token, u32 row) {
        return partials + (k_warp * share.tokens + token) * (Tile::ROWS + 4) + row;  // padded against bank conflicts
    };
#pragma unroll
    for (int r = 0; r < Tile::ROW_TILES; ++r) {
#pragma unroll
        for (int t = 0; t < Tile::TOKEN_TILES; ++t) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 token = 8 * t + product.lane % 4 * 2 + i % 2;
                const u32 row = product.first_row + 16 * r + product.lane / 4 + i / 2 * 8;
                if (token < share.tokens) *partial(product.k_warp, token, row) = product.sums[r][t][i];
            }
        }
    }
    Cluster<Tile::SPLIT>::synchronize();

    constexpr int OWN_ROWS = Tile::ROWS / Tile::SPLIT;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < share.tokens * OWN_ROWS; i += Tile::THREADS) {
        const u32 token = i / OWN_ROWS, row = share.rank * OWN_ROWS + i % OWN_ROWS;
        f32 sum = 0;
#pragma unroll
        for (int part = 0; part < Tile::SPLIT * Tile::K_WARPS; ++part) {
            sum = exact_add(sum, Cluster<Tile::SPLIT>::read(partial(part % Tile::K_WARPS, token, row), part / Tile::K_WARPS));
        }
        if (row < share.rows) result.store(share.first_token + token, share.first_row + row, sum);
    }
    Cluster<Tile::SPLIT>::leave();
}

template <class Tile, class Decoder, class X, class Result>
DEVICE void matmul_tensor_core(Decoder decoder, Activations<X> x, Result result, u32 depth, u32 token_blocks,
                               u32 prefetch_row_bytes) {
    extern __shared__ __align__(128) u8 stages[];
    const Share<Tile> share(result.rows, result.tokens, depth, token_blocks);
    prefetch_weights(decoder, share, prefetch_row_bytes);
    StageLoader<Tile, X> loader(decoder, x, share);
    WarpProduct<Tile, Decoder, X> product(decoder, share);
    await_earlier_kernels();

    const u32 first_stage = shared_address(stages), last_stage = first_stage + (Tile::STAGES - 1) * share.stage_bytes();
    auto scales = product.load_scales(share.begin, depth);
#pragma unroll
    for (int stage = 0; stage < Tile::STAGES - 1; ++stage) loader.start_next(first_stage + stage * share.stage_bytes());

    u32 ready = first_stage, vacant = last_stage;
#pragma unroll 1
    for (u32 column = share.begin; column < share.end; column += Tile::COLUMNS) {
        // One barrier does for both: every thread's copies into `ready` have landed, and every warp
        // has finished with `vacant`.
        await_copies<Tile::STAGES - 2>();
        __syncthreads();
        const auto next_scales = product.load_scales(column + Tile::COLUMNS, depth);
        loader.start_next(vacant);
        product.add(ready, scales);
        scales = next_scales;
        vacant = ready;
        ready = ready == last_stage ? first_stage : ready + share.stage_bytes();
    }

    __syncthreads();  // the partial sums reuse the stages' memory
    combine_and_store(product, share, reinterpret_cast<f32*>(stages), result);
}
