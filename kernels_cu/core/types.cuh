// Scalar types. No toolkit header is included anywhere, so that NVRTC alone can compile the kernels.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;

// Storage only: arithmetic goes through float32 or through packed pairs.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define DEVICE __device__ __forceinline__

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A number that the caller holds either on the device or on the host.
struct Scalar {
    const f32* pointer;
    f32 value;

    DEVICE f32 get() const { return pointer ? *pointer : value; }
};
