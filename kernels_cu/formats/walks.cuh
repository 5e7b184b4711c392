// Which weights each thread of a block decodes. A format picks the walk that fetches its bytes once.
//
// `locate<RUN, RUNS>(run)` is the start of one of this thread's RUNS runs, and `holds<RUN>(at)` says whether
// that run exists. Adjacent lanes take adjacent runs, so that stores fill whole sectors.
#pragma once
#include "core/divisor.cuh"
#include "formats/decoder.cuh"

constexpr int WALK_THREADS = 256;

// A block covers one stretch of the flattened weight.
struct InOrder {
    i64 count;
    Divisor columns;

    DEVICE At place(i64 index) const {
        const Division position = columns.divide(index);
        return {index, position.quotient, position.remainder};
    }
    template <int RUN, int RUNS> DEVICE At locate(int run) const {
        const i64 block_start = i64(blockIdx.x) * (RUNS * WALK_THREADS * RUN);
        return place(block_start + (run * WALK_THREADS + threadIdx.x) * RUN);
    }
    template <int RUN> DEVICE bool holds(At at) const { return at.index + RUN <= count; }
};

// A block covers a stretch of the eight rows whose swizzled scales share sectors, a row to a warp.
// In order, it would use a quarter of each sector that it fetched.
struct BySwizzledRows {
    i64 rows, columns;
    Divisor blocks_per_row;

    template <int RUN, int RUNS> DEVICE At locate(int run) const {
        const Division block = blocks_per_row.divide(blockIdx.x);
        const u64 octet = block.quotient;
        const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        const i64 row = octet / 16 * 128 + octet % 16 * 2 + warp / 2 * 32 + warp % 2;
        const i64 column = block.remainder * (RUNS * WARP * RUN) + (run * WARP + lane) * RUN;
        return {row * columns + column, row, column};
    }
    template <int RUN> DEVICE bool holds(At at) const { return at.row < rows && at.column < columns; }
};
