// Int4: value[row, k] = signed nibble * scales[row, k / GROUP]. GROUP = 0 means one scale for the row.
#pragma once
#include "formats/kinds.cuh"

template <u32 GROUP, class Scale_> struct Int4 {
    using Scale = Scale_;

    const u8* data;
    const Scale* scales;
    i64 row_bytes;
    i64 row_scales;

    using Kind = SignedNibbles;

    struct Shared {
        typename Kind::Shared kind;
    };
    template <int N> struct Loaded {
        Codes<N, 4> codes;
        Scale scale;
    };

    DEVICE void prepare(Shared&) const {}
    template <int N> DEVICE Loaded<N> load(At at) const {
        return {load_codes<N, 4, false>(codes_of(at.row), at.column), scales_of(at.row)[group_of(u64(at.column))]};
    }
    template <int N> DEVICE Run<N, 4> arrange(const Loaded<N>& loaded, const Shared&) const {
        return {loaded.codes, to_float(loaded.scale)};
    }

    // The tensor-core matmul copies whole rows of codes itself, and scales sums rather than weights.
    // It needs GROUP to be a multiple of 32. Aligned spans of SCALE_SPAN columns then share a scale.
    static constexpr int SCALE_SPAN = GROUP % 128 == 0 ? 128 : GROUP % 64 == 0 ? 64 : 32;

    DEVICE const u8* codes_of(i64 row) const { return data + row * row_bytes; }
    DEVICE const Scale* scales_of(i64 row) const { return scales + row * row_scales; }
    template <class Unsigned> static DEVICE Unsigned group_of(Unsigned column) {
        if constexpr (GROUP == 0) {
            return 0;
        } else {
            return column / GROUP;
        }
    }
};
