// Vector operations that only attention needs.
#pragma once
#include "simd.h"

// Where bfloat16 has no products, those of 16-bit integers are the fastest. They err less than it does,
// unless a few of a key's dimensions are over twenty times the others.
// -DINEXACT chooses them for float32 too.
#if (ELEMENT_BYTES == 2 || defined(INEXACT)) && !PAIRS && !FP8_KV && \
    (defined(__AVX512VNNI__) || (defined(__AVX2__) && LANES == 8))
#define INTEGERS 1
#else
#define INTEGERS 0
#endif

#if LANES == 16
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
                        f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#define EACH_LANE_BIT(f) f(8) f(4) f(2) f(1)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#define EACH_LANE_BIT(f) f(4) f(2) f(1)
#else
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#define EACH_LANE_BIT(f) f(2) f(1)
#endif

// Lane i of the result is lane f(i, x) of `a` and `b` laid end to end.
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (ivec){EACH_LANE(f, x)})
#endif
#define PARTNER(i, bit) (i ^ bit)
// Squares of four are transposed by interleaving, which every processor can do, and larger ones by corners.
#define LOWER(i, bit) (bit < 4 ? (i & ~3) + (i & 3) / 2 + (i & 1) * LANES : i & bit ? LANES + i - bit : i)
#define UPPER(i, bit) (LOWER(i, bit) + MAX(bit, 2))

INLINE ivec lane_numbers(void) { return (ivec){EACH_LANE(PARTNER, 0)}; }

INLINE void transpose(vec *square) {
#define EXCHANGE(bit) \
    UNROLL for (int i = 0; i < LANES; i++) { \
        if (i & bit) continue; \
        vec a = square[i], b = square[i + bit]; \
        square[i] = SHUFFLE(a, b, LOWER, bit), square[i + bit] = SHUFFLE(a, b, UPPER, bit); \
    }
    EACH_LANE_BIT(EXCHANGE)
}

// `b` where either is NaN. Compilers make two instructions of `larger`.
INLINE vec maximum(vec a, vec b) {
#ifdef __AVX__
    vec result;
    __asm__("vmaxps %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    return result;
#else
    return larger(a, b);
#endif
}

// These leave their result in every lane.
INLINE vec spread_maximum(vec v) {
#define TAKE_MAXIMUM(bit) v = maximum(v, SHUFFLE(v, v, PARTNER, bit));
    EACH_LANE_BIT(TAKE_MAXIMUM)
    return v;
}

INLINE vec spread_sum(vec v) {
#define TAKE_SUM(bit) v += SHUFFLE(v, v, PARTNER, bit);
    EACH_LANE_BIT(TAKE_SUM)
    return v;
}

// The built-in functions spare each build the time that <immintrin.h> takes to read.
INLINE int any_above(vec v, float limit) {
#if LANES == 16
    enum { GREATER = 14, CURRENT_ROUNDING = 4 };
    return __builtin_ia32_cmpps512_mask(v, splat(limit), GREATER, 0xffff, CURRENT_ROUNDING);
#elif LANES == 8
    return __builtin_ia32_movmskps256((vec)(v > limit));
#else
    ivec above = v > limit;
    return above[0] | above[1] | above[2] | above[3];
#endif
}

#define ROUNDER 12582912.0f  // adding 1.5 * 2^23 rounds to an integer, which the low bits then hold

// 2^x within 2 units in the last place, for x below 127. It is exactly 1 at 0, and 0 from -127 down.
INLINE vec power_of_two(vec x) {
    x = maximum(splat(-127), x);
    vec rounded = x + (ROUNDER + 127), r = x - (rounded - (ROUNDER + 127));
#if INTEGERS
    vec series = (r * 0.0550089309f + 0.242210969f) * r + 0.693282928f;  // only within 0.01%
#else
    vec series = (r * 0.00132647272f + 0.00967151281f) * r + 0.0555073374f;
    series = (series * r + 0.240222421f) * r + 0.693146978f;
#endif
    return (series * r + 1.0f) * (vec)((uvec)rounded << 23);
}

// 2 * LANES elements of a line, in whichever order is cheapest. Those past the line's end are zero.
typedef struct { vec first, second; } chunk;
#define CHUNK (2 * LANES)

INLINE chunk load_chunk(const element *line, int size, int index) {
    element padded[CHUNK] = {0};
    const element *p = line + index * CHUNK;
    if (size % CHUNK && index == size / CHUNK) p = memcpy(padded, p, size % CHUNK * sizeof *p);
    const uvec *words = (const uvec *)p;
    if (sizeof(element) == 2) return (chunk){(vec)(words[0] << 16), (vec)(words[0] & 0xffff0000)};
    return (chunk){(vec)words[0], (vec)words[1]};
}

INLINE void store_chunk(element *line, int size, int index, chunk c) {
#if ELEMENT_BYTES == 2
    uvec words = ROUND_TO_EVEN((uvec)c.first) | ROUND_TO_EVEN((uvec)c.second) << 16;
#else
    chunk words = c;
#endif
    if (index < size / CHUNK) memcpy(line + index * CHUNK, &words, sizeof words);
    else memcpy(line + index * CHUNK, &words, size % CHUNK * sizeof *line);
}
