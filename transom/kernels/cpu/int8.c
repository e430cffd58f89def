// Products in 8-bit integers. Built without fused multiply-adds, every processor gives the same bits.
//
// Each SPAN of values is rotated by a Hadamard matrix, which leaves a product as it was but spreads an outlier
// over the span. A scale can then serve a whole group.
#include "int8.h"

#define STEP 4
#define SPAN 64
#define GROWTH SPAN  // of both rotations
#define SIGNS 0x9E3779B97F4A7C15  // flipped first, or inputs of one sign would pile up in one place
#define LEAST_SCALE 0x1p-100f

INLINE void put_step(uint8_t *bytes, const code *weights) {
    for (int i = 0; i < STEP; i++) bytes[BYTE_OF_INPUT(i)] = weights[i] + WEIGHT_OFFSET;
}

#include "integer_panels.h"

#define FOUR(first, apart) first ^ apart, (first + 1) ^ apart, (first + 2) ^ apart, (first + 3) ^ apart
#if LANES == 16
#define PARTNERS(apart) FOUR(0, apart), FOUR(4, apart), FOUR(8, apart), FOUR(12, apart)
#elif LANES == 8
#define PARTNERS(apart) FOUR(0, apart), FOUR(4, apart)
#else
#define PARTNERS(apart) FOUR(0, apart)
#endif
#ifdef __clang__
#define SWAPPED(v, apart) __builtin_shufflevector(v, v, PARTNERS((apart) % LANES))
#else
#define SWAPPED(v, apart) __builtin_shuffle(v, (ivec){PARTNERS((apart) % LANES)})
#endif
#define LANE_NUMBERS ((uvec){PARTNERS(0)})
#define BUTTERFLY(v, apart) add_signed(SWAPPED(v, apart), v, negated(splat(1), LANE_NUMBERS / (apart)))

// Where the lowest bit of `which` is set.
INLINE vec negated(vec v, uvec which) { return (vec)((uvec)v ^ which << 31); }

// The result is also sqrt(SPAN) times as long.
INLINE void rotate_span(const vec *x, vec *out) {
    vec v[SPAN / LANES];
    UNROLL for (int i = 0; i < SPAN / LANES; i++) {
        v[i] = negated(x[i], (uint32_t)(SIGNS >> i * LANES) >> LANE_NUMBERS);
        v[i] = BUTTERFLY(v[i], 1);
        v[i] = BUTTERFLY(v[i], 2);
        if (LANES > 4) v[i] = BUTTERFLY(v[i], 4);
        if (LANES > 8) v[i] = BUTTERFLY(v[i], 8);
    }
    UNROLL for (int apart = 1; apart < SPAN / LANES; apart *= 2)
        UNROLL for (int i = 0; i < SPAN / LANES; i++)
            if (!(i & apart)) {
                vec sum = v[i] + v[i + apart];
                v[i + apart] = v[i] - v[i + apart], v[i] = sum;
            }
    UNROLL for (int i = 0; i < SPAN / LANES; i++) out[i] = v[i];
}

// As integers, NaN is the largest.
INLINE float scale_for(ivec sizes) {
    sizes = larger_integers(sizes, SWAPPED(sizes, 1)), sizes = larger_integers(sizes, SWAPPED(sizes, 2));
    sizes = larger_integers(sizes, SWAPPED(sizes, 4)), sizes = larger_integers(sizes, SWAPPED(sizes, 8));
    return scale_of_at_least((float_bits){.bits = sizes[0]}.value * (1.0f / 127), LEAST_SCALE);
}

static void quantise(const input_row *x, int64_t first, quantised *out) {
    const int vectors = group_size(x->count, first) / LANES;
    _Alignas(64) vec rotated[GROUP / LANES];
    const vec *values = rotated;
    if (x->value_bytes == 4 && first + vectors * LANES <= x->count)
        values = (const vec *)x->values + first / LANES;
    else
        NO_UNROLL for (int i = 0; i < vectors; i++) rotated[i] = load_inputs(*x, first + i * LANES);
    const char *later = (const char *)x->values + (first + 2 * GROUP) * x->value_bytes;
    ivec sizes = {0};
    NO_UNROLL for (int i = 0; i < vectors; i += SPAN / LANES, later += SPAN * x->value_bytes) {
        prefetch_step(later, SPAN * sizeof(float));
        rotate_span(values + i, rotated + i);
        UNROLL for (int k = 0; k < SPAN / LANES; k++)
            sizes = larger_integers(sizes, (ivec)rotated[i + k] & 0x7fffffff);
    }
    const float scale = scale_for(sizes), inverse = 1 / scale;
    uvec totals = {0};
    NO_UNROLL for (int i = 0; i < vectors; i++) {
        uvec levels = nearest_integers(rotated[i] * inverse);
        ((codes *)out->codes)[i] = __builtin_convertvector(levels, codes);
        totals += levels;
    }
    uint32_t total = 0;
    for (int i = 0; i < LANES; i++) total += totals[i];
    out->scale = scale, out->start = -WEIGHT_OFFSET * (int16_t)total;
}
