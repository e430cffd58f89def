// What a KV pool holds: the activations' own type, or float8_e4m3fn if FP8_KV is 1.
#pragma once
#include "simd.h"

#if FP8_KV
typedef uint8_t stored;
#define FP8_NAN 0x7f
#define FP8_REBIAS (120 << 3)  // float32's exponent bias less FP8's, above three bits of mantissa

// The nearest value, ties to even, saturating at 448.
INLINE stored to_fp8(float x) {
    uint32_t bits = (float_bits){x}.bits, sign = bits >> 24 & 0x80;
    if (x != x) return sign | FP8_NAN;
    float_bits size = {MIN(fabsf(x), 448.0f)};
    // Floats near 2^14 are spaced like FP8's subnormals, so the addition does the rounding.
    if (size.value < 0x1p-6f) return sign | ((float_bits){size.value + 0x1p14f}.bits & 0xf);
    return sign | (((size.bits + 0x7ffff + (size.bits >> 20 & 1)) >> 20) - FP8_REBIAS);
}

// Exact. It has masks for branches so that loops vectorise, and makes no float32 subnormal, which is slow.
INLINE float from_fp8(stored x) {
    int32_t size = x & 0x7f, is_subnormal = -(size < 8), is_nan = -(size == FP8_NAN);
    uint32_t subnormal = (float_bits){size * 0x1p-9f}.bits, normal = (uint32_t)(size + FP8_REBIAS) << 20;
    uint32_t bits = (subnormal & is_subnormal) | (normal & ~is_subnormal) | (is_nan & 0x7fc00000);
    return (float_bits){.bits = bits | (uint32_t)(x & 0x80) << 24}.value;
}

INLINE void write_kv(stored *restrict pool, const element *restrict x, int64_t count) {
    for (int64_t i = 0; i < count; i++) pool[i] = to_fp8(widen(x[i]));
}

INLINE const element *read_kv(const stored *restrict pool, element *restrict scratch, int64_t count) {
    for (int64_t i = 0; i < count; i++) scratch[i] = narrow_exact(from_fp8(pool[i]));
    return scratch;
}
#else
typedef element stored;
INLINE void write_kv(stored *pool, const element *x, int64_t count) { memcpy(pool, x, count * sizeof *x); }
INLINE const element *read_kv(const stored *pool, element *scratch, int64_t count) { return pool; }
#endif
