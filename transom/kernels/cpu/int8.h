// Exact sums of products of 8-bit codes, four to a lane, in the best form that the processor has.
// -DPORTABLE_INT8 chooses the form that any processor compiles.
#pragma once
#include "simd.h"

#if !defined(PORTABLE_INT8) && LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#define X86_VECTOR __m512i
#elif !defined(PORTABLE_INT8) && LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define X86_VECTOR __m256i
#endif
#ifdef X86
#include <immintrin.h>
#endif

#if defined(X86) && (defined(__AVX512VNNI__) || (LANES == 8 && defined(__AVXVNNI__)))
// VNNI multiplies unsigned bytes by signed ones. So weights are stored plus 128, and sums start below zero.
#define WEIGHT_OFFSET 128
#define INTEGER_TILE_ROWS (LANES == 16 ? 8 : 6)
#define BYTE_OF_INPUT(i) (i)
typedef int8_t code;

INLINE ivec add_step(ivec sums, const code *x, ivec weights) {
    int32_t quad;
    memcpy(&quad, x, sizeof quad);
    return (ivec)X86(dpbusd_epi32)((X86_VECTOR)sums, (X86_VECTOR)weights, X86(set1_epi32)(quad));
}
#else
// In 16 bits, a lane's low bytes meet the first two inputs, and its high bytes the other two.
#define WEIGHT_OFFSET 0
#define INTEGER_TILE_ROWS (LANES == 16 ? 8 : 4)
#define BYTE_OF_INPUT(i) ((i) % 2 * 2 + (i) / 2)
typedef int16_t code;
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));

INLINE ivec add_step(ivec sums, const code *x, ivec weights) {
    int32_t first, last;
    memcpy(&first, x, sizeof first), memcpy(&last, x + 2, sizeof last);
    shorts low = (shorts)((unsigned_shorts)weights << 8) >> 8, high = (shorts)weights >> 8;
#ifdef X86
    return sums + (ivec)X86(madd_epi16)((X86_VECTOR)low, X86(set1_epi32)(first)) +
           (ivec)X86(madd_epi16)((X86_VECTOR)high, X86(set1_epi32)(last));
#else
    // Codes stop at 127, so two products fit in 16 bits.
    ivec pairs = (ivec)(low * (shorts)((ivec){0} + first) + high * (shorts)((ivec){0} + last));
    return sums + ((ivec)((uvec)pairs << 16) >> 16) + (pairs >> 16);
#endif
}
#endif

#ifdef X86
INLINE ivec larger_integers(ivec a, ivec b) { return (ivec)X86(max_epi32)((X86_VECTOR)a, (X86_VECTOR)b); }
#else
INLINE ivec larger_integers(ivec a, ivec b) { return (ivec)choose(a > b, (vec)a, (vec)b); }
#endif

// Each sign is 1 or -1, so fusing the two operations changes no bit.
#if defined(X86) && defined(__FMA__)
INLINE vec add_signed(vec sum, vec v, vec signs) { return X86(fmadd_ps)(v, signs, sum); }
#else
INLINE vec add_signed(vec sum, vec v, vec signs) { return sum + v * signs; }
#endif
