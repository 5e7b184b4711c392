// How the tensor-core matmul divides its work, and where the operands lie in shared memory.
#pragma once
#include "core/types.cuh"

constexpr int CHUNK = 16;        // bytes in one asynchronous copy
constexpr int CHUNK_CODES = 32;  // 4-bit codes in a chunk
constexpr int CHUNK_VALUES = 8;  // activations in a chunk

// A block's warps form a ROW_WARPS by K_WARPS grid. From each stage of the pipeline, a warp multiplies
// ROW_TILES tiles of 16 rows by TOKEN_TILES tiles of 8 tokens, over STEPS times 128 columns. A cluster of
// SPLIT blocks shares the same rows and tokens, and divides the columns.
template <int ROW_WARPS_, int ROW_TILES_, int K_WARPS_, int STEPS_, int TOKEN_TILES_, int STAGES_, int SPLIT_>
struct Tiling {
    static constexpr int ROW_TILES = ROW_TILES_, TOKEN_TILES = TOKEN_TILES_;
    static constexpr int K_WARPS = K_WARPS_, STAGES = STAGES_, SPLIT = SPLIT_;

    static constexpr int THREADS = WARP * ROW_WARPS_ * K_WARPS;
    static constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS_;
    static constexpr int TOKENS = 8 * TOKEN_TILES;
    static constexpr int WARP_CHUNKS = STEPS_ * 128 / CHUNK_CODES;
    static constexpr int ROW_CHUNKS = WARP_CHUNKS * K_WARPS;
    static constexpr int COLUMNS = ROW_CHUNKS * CHUNK_CODES;
    static constexpr int TOKEN_CHUNKS = COLUMNS / CHUNK_VALUES;

    static_assert(ROW_TILES % 2 == 0, "one `ldmatrix` reads two tiles");
    static_assert(ROW_CHUNKS % 8 == 0, "the swizzle permutes eight chunks");
    static_assert(THREADS % ROW_CHUNKS == 0, "a thread copies the same columns of each row");
    static_assert(ROWS % SPLIT == 0, "the blocks of a cluster share out the final sums");
};

// A stage holds the codes, the scales, and the activations of the tokens that exist.
// `Tiling.shared_bytes` in Python has the same sizes.
template <class Tile, class Decoder> struct StageLayout {
    // A row has only a few scales in a stage, at any alignment, so it gets the 4-byte words that cover them.
    static constexpr int SCALE_SIZE = sizeof(typename Decoder::Scale);
    static constexpr int SCALE_WORDS = ceil_div((Tile::COLUMNS / Decoder::SCALE_SPAN - 1) * SCALE_SIZE, 4) + 1;
    static constexpr int SCALE_PITCH = 4 * (SCALE_WORDS | 1);  // odd, so that rows lie in different banks
    static constexpr int ROW_PITCH = Tile::ROW_CHUNKS * CHUNK, TOKEN_PITCH = Tile::TOKEN_CHUNKS * CHUNK;
    static constexpr int EIGHT_CHUNKS = 8 * CHUNK;
    static constexpr int SCALES = Tile::ROWS * ROW_PITCH, TOKENS = SCALES + Tile::ROWS * SCALE_PITCH;

    // Chunks are permuted within their rows so that the eight that one phase of a read fetches lie in
    // different banks: `ldmatrix` takes one from each of eight rows, and a load four from each of two tokens.
    static DEVICE u32 code(u32 row, u32 chunk) { return row * ROW_PITCH + (chunk ^ row % 8) * CHUNK; }
    static DEVICE u32 scale_word(u32 row, u32 word) { return SCALES + row * SCALE_PITCH + 4 * word; }
    static DEVICE u32 activation(u32 token, u32 chunk) {
        return TOKENS + token * TOKEN_PITCH + (chunk ^ token % 2 * 4) * CHUNK;
    }
    static DEVICE u32 size(u32 tokens) { return TOKENS + tokens * TOKEN_PITCH; }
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
};
