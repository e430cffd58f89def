// Products for bfloat16 in 16-bit integers, on an x86 processor that cannot multiply bfloat16 itself. One
// instruction does twice as many as in float32, and the codes round a tenth as much as bfloat16 does.
#include <immintrin.h>

#include "simd.h"

#define STEP 2
#define SPAN 16
#define GROWTH 1
#define INTEGER_TILE_ROWS (LANES == 16 ? 8 : 6)
#define GROUP_LENGTH 32000  // Euclidean, in codes, so that neither a code nor a group's sum overflows
#define LEAST_SCALE 0x1p-70f  // for values whose squares vanish

typedef int16_t code;

INLINE ivec add_step(ivec sums, const code *x, ivec weights) {
    int32_t both;
    memcpy(&both, x, sizeof both);
#if LANES == 16 && defined(__AVX512VNNI__)
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(both));
#elif LANES == 16
    return sums + (ivec)_mm512_madd_epi16((__m512i)weights, _mm512_set1_epi32(both));
#else
    return sums + (ivec)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(both));
#endif
}

INLINE void put_step(uint8_t *bytes, const code *weights) { memcpy(bytes, weights, STEP * sizeof(code)); }

#include "integer_panels.h"

static void quantise(const input_row *x, int64_t first, quantised *out) {
    const int vectors = group_size(x->count, first) / LANES;
    vec values[GROUP / LANES], squares = {0};
    NO_UNROLL for (int i = 0; i < vectors; i++) {
        values[i] = load_inputs(*x, first + i * LANES);
        squares += values[i] * values[i];
    }
    out->scale = scale_of_at_least(sqrtf(lane_sum(squares)) * (1.0f / GROUP_LENGTH), LEAST_SCALE);
    out->start = 0;
    const float inverse = 1 / out->scale;
    NO_UNROLL for (int i = 0; i < vectors; i++)
        ((codes *)out->codes)[i] = __builtin_convertvector(nearest_integers(values[i] * inverse), codes);
}
