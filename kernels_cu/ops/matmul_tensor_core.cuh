// result[token, row] = sum over groups g of scale[row, g] * (x[token, g] . codes[row, g]), on tensor cores.
//
// With few tokens the time goes to reading the weights, so the kernel is a pipeline that keeps memory
// busy: `cp.async` brings the packed rows, as they are stored, with their scales and activations through
// several stages of shared memory. Codes are the 16-row A operand and tokens the 8-wide B operand, so one
// token costs as much as eight. The codes are exact in 16 bits and the scales apply to float32 sums, so
// no weight is ever rounded. The warps and blocks that divide k add their sums in a fixed order.
//
// Needs sm_80, 16-bit activations with 16-byte aligned rows, and a depth that is a multiple of 32 and at
// most 2^24. matmul_tiling.cuh has the thread mapping.
#pragma once
#include "core/cluster.cuh"
#include "formats/decoder.cuh"
#include "ops/matmul_loader.cuh"

// This warp's running sums, and the arithmetic that adds a stage to them, a chunk of columns at a time.
template <class Tile, class Decoder, class X, class Layout = StageLayout<Tile, Decoder>> struct WarpProduct {
    using Kind = typename Decoder::Kind;
    static constexpr int SPAN_CHUNKS = Decoder::SCALE_SPAN / CHUNK_CODES;

    // A lane's part of one chunk: eight codes from each of its rows, and the same columns of its tokens.
    struct Fragments {
        Bytes<16> codes[Tile::ROW_TILES / 2], x[Tile::TOKEN_TILES];
    };

    const u32 lane = threadIdx.x % WARP;
    const u32 k_warp = threadIdx.x / WARP % Tile::K_WARPS;
    const u32 first_row = threadIdx.x / WARP / Tile::K_WARPS * Tile::ROW_TILES * 16;
    const u32 first_chunk = k_warp * Tile::WARP_CHUNKS;
    // Where this lane reads in a stage. The swizzles repeat every 8 rows and every 8 chunks, so its other
    // reads are at fixed distances from these.
    u32 code_read[Tile::WARP_CHUNKS], token_read[Tile::TOKEN_TILES][2], scale_read;
    u32 scale_skew, first_column, end;
    f32 scales[2 * Tile::ROW_TILES];
    f32 span_sums[Tile::ROW_TILES][Tile::TOKEN_TILES][4], sums[Tile::ROW_TILES][Tile::TOKEN_TILES][4] = {};

    DEVICE WarpProduct(const Decoder& decoder, const Share<Tile>& share) : end(share.end) {
#pragma unroll
        for (int i = 0; i < Tile::WARP_CHUNKS; ++i) {
            code_read[i] = kept(Layout::code(first_row + lane, first_chunk + i));
        }
#pragma unroll
        for (int i = 0; i < 2 * Tile::TOKEN_TILES; ++i) {
            // Tokens past the end repeat the last one, and are not stored.
            const u32 token = min(i / 2 * 8 + lane / 4, share.tokens - 1);
            token_read[i / 2][i % 2] = kept(Layout::activation(token, 4 * (first_chunk + i % 2) + lane % 4));
        }
        scale_read = kept(Layout::scale_word(first_row + lane / 4, 0));
        scale_skew = kept(lane / 4 * u32(decoder.row_scales) * Layout::SCALE_SIZE);
        first_column = kept(first_chunk * CHUNK_CODES);
    }

    DEVICE Fragments read(u32 stage, int chunk) const {
        Fragments fragments;
#pragma unroll
        for (int i = 0; i < Tile::ROW_TILES / 2; ++i) {
            fragments.codes[i] = load_matrices(stage + code_read[chunk] + 32 * i * Layout::ROW_PITCH);
        }
#pragma unroll
        for (int t = 0; t < Tile::TOKEN_TILES; ++t) {
            fragments.x[t] = load_shared_chunk(stage + token_read[t][chunk % 2] + chunk / 2 * Layout::EIGHT_CHUNKS);
        }
        return fragments;
    }

    // If a span of columns that share a scale begins at this chunk, reads its scales and clears its sums.
    DEVICE void open_span(u32 stage, u32 stage_column, int chunk) {
        if (chunk % SPAN_CHUNKS != 0) return;
        const u32 stage_start = Decoder::group_of(stage_column) * Layout::SCALE_SIZE;
        const u32 column = stage_column + first_column + chunk * CHUNK_CODES;
        const u32 place_in_word = (scale_skew + stage_start) % 4;
        const u32 offset = place_in_word + Decoder::group_of(column) * Layout::SCALE_SIZE - stage_start;
#pragma unroll
        for (int i = 0; i < 2 * Tile::ROW_TILES; ++i) {
            const u32 from = stage + scale_read + offset + 8 * i * Layout::SCALE_PITCH;
            // Past the end lie another row's scales, which might be infinite.
            const f32 scale = load_shared_float<typename Decoder::Scale>(from);
            scales[i] = column < end ? scale : 0;
#pragma unroll
            for (int j = 0; j < 2 * Tile::TOKEN_TILES; ++j) span_sums[i / 2][j / 2][i % 2 * 2 + j % 2] = 0;
        }
    }

    DEVICE void add(const Fragments& fragments, int chunk) {
        u32 x[Tile::TOKEN_TILES][4];
#pragma unroll
        for (int t = 0; t < Tile::TOKEN_TILES; ++t) Kind::match_order(fragments.x[t], x[t]);
#pragma unroll
        for (int r = 0; r < Tile::ROW_TILES; ++r) {
            u32 upper[4], lower[4];
            Kind::template to_pairs<X>(fragments.codes[r / 2].word[r % 2 * 2], upper);
            Kind::template to_pairs<X>(fragments.codes[r / 2].word[r % 2 * 2 + 1], lower);
#pragma unroll
            for (int i = 0; i < 2 * Tile::TOKEN_TILES; ++i) {
                const int p = i / Tile::TOKEN_TILES * 2, t = i % Tile::TOKEN_TILES;
                multiply_accumulate<X>(span_sums[r][t], upper[p], lower[p], upper[p + 1], lower[p + 1],
                                       x[t][p], x[t][p + 1]);
            }
            if ((chunk + 1) % SPAN_CHUNKS != 0) continue;
#pragma unroll
            for (int i = 0; i < 4 * Tile::TOKEN_TILES; ++i) {
                f32& sum = sums[r][i / 4][i % 4];
                sum = exact_fma(span_sums[r][i / 4][i % 4], scales[2 * r + i % 4 / 2], sum);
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
        for (int i = 0; i < 4 * Tile::TOKEN_TILES; ++i) {
            const u32 token = i / 4 * 8 + product.lane % 4 * 2 + i % 2;
            const u32 row = product.first_row + 16 * r + product.lane / 4 + i % 4 / 2 * 8;
            if (token < share.tokens) *partial(product.k_warp, token, row) = product.sums[r][i / 4][i % 4];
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
            const f32* place = partial(part % Tile::K_WARPS, token, row);
            sum = exact_add(sum, Cluster<Tile::SPLIT>::read(place, part / Tile::K_WARPS));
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
    StageLoader<Tile, Decoder, X> loader(decoder, x, share);
    WarpProduct<Tile, Decoder, X> product(decoder, share);
    const u32 stage_size = StageLayout<Tile, Decoder>::size(share.tokens);
    const u32 first_stage = shared_address(stages), last_stage = first_stage + (Tile::STAGES - 1) * stage_size;
    await_earlier_kernels();

#pragma unroll
    for (int stage = 0; stage < Tile::STAGES - 1; ++stage) {
        loader.start(first_stage + stage * stage_size);
        loader.commit();
    }
    await_copies<Tile::STAGES - 2>();
    __syncthreads();

    u32 ready = first_stage, vacant = last_stage;
    typename decltype(product)::Fragments fragments = {};
    if (share.begin < share.end) fragments = product.read(ready, 0);
#pragma unroll 1
    for (u32 column = share.begin; column < share.end; column += Tile::COLUMNS) {
#pragma unroll
        for (int chunk = 0; chunk < Tile::WARP_CHUNKS; ++chunk) {
            // Each chunk's arithmetic hides the next one's reads and a share of the copies.
            const auto current = fragments;
            product.open_span(ready, column, chunk);
            if (chunk + 1 < Tile::WARP_CHUNKS) {
                fragments = product.read(ready, chunk + 1);
                loader.start(vacant, chunk, Tile::WARP_CHUNKS - 1);
            } else {
                // One barrier does for both: the next stage has landed, and no warp will read this one again.
                loader.commit();
                await_copies<Tile::STAGES - 2>();
                __syncthreads();
                vacant = ready;
                ready = ready == last_stage ? first_stage : ready + stage_size;
                if (column + Tile::COLUMNS < share.end) fragments = product.read(ready, 0);
            }
            product.add(current, chunk);
        }
    }
    // After the last barrier the stages are free to hold the partial sums.
    combine_and_store(product, share, reinterpret_cast<f32*>(stages), result);
}
