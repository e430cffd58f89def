// Vector arithmetic in GCC's portable notation, sized to the widest unit of the machine that builds it.
// ELEMENT_BYTES (4 for float32, 2 for bfloat16) is the type of activations. Sums are float32.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(LANES)  // a test asks for narrower vectors
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef union { float value; uint32_t bits; } float_bits;

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE vec widen_halves(hvec bfloat16) { return (vec)(__builtin_convertvector(bfloat16, uvec) << 16); }

INLINE float lane_sum(vec v) {
    typedef float quad __attribute__((vector_size(16)));
    union { vec whole; quad parts[LANES / 4]; } split = {v};
    quad sum = split.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Within two units in the last place. Exactly zero below -87, so that masked scores weigh nothing.
INLINE vec vector_exp(vec x) {
    ivec vanishes = x < -87.0f;
    x = choose(vanishes, splat(0), choose(x > 88.0f, splat(88.0f), x));
    vec shifted = x * 1.44269504089f + 12582912.0f;  // adding 1.5 * 2^23 rounds to an integer
    vec n = shifted - 12582912.0f;
    vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(vanishes, splat(0), (series * r + 1.0f) * power);
}

INLINE vec silu(vec x) { return x / (1.0f + vector_exp(-x)); }

// The tanh form, as (1 + tanh u) / 2 = 1 / (1 + exp(-2u)). The constant is 2 * sqrt(2 / pi).
INLINE vec gelu(vec x) { return x / (1.0f + vector_exp(-1.59576912161f * (x + 0.044715f * x * x * x))); }

#if ELEMENT_BYTES == 4
typedef float element;
INLINE float widen(element x) { return x; }
INLINE element narrow(float x) { return x; }
INLINE element narrow_exact(float x) { return x; }
INLINE vec load(const element *p) { return *(const vec *)p; }
INLINE void store(element *p, vec v) { *(vec *)p = v; }
#else
typedef uint16_t element;
#define ROUND_TO_EVEN(bits) (((bits) + 0x7fff + (((bits) >> 16) & 1)) >> 16)
INLINE float widen(element x) { return (float_bits){.bits = (uint32_t)x << 16}.value; }
INLINE element narrow(float x) { return ROUND_TO_EVEN((float_bits){.value = x}.bits); }
INLINE element narrow_exact(float x) { return (float_bits){.value = x}.bits >> 16; }
INLINE vec load(const element *p) { return widen_halves(*(const hvec *)p); }
INLINE void store(element *p, vec v) { *(hvec *)p = __builtin_convertvector(ROUND_TO_EVEN((uvec)v), hvec); }
#endif

// A processor that can multiplies two pairs of bfloat16 in each lane, into a float32 sum. -DPLAIN_PAIRS
// spells that out, so that the code around it can be tested on any machine.
typedef uint32_t pair __attribute__((aligned(2), may_alias));
#if ELEMENT_BYTES == 2 && defined(PLAIN_PAIRS)
#define PAIRS 1
INLINE vec add_pairs(vec sum, uint32_t one, uvec many) {
    return sum + widen(one >> 16) * (vec)(many & 0xffff0000) + widen(one) * (vec)(many << 16);
}
#elif ELEMENT_BYTES == 2 && defined(__AVX512BF16__)
#include <immintrin.h>
#define PAIRS 1
INLINE vec add_pairs(vec sum, uint32_t one, uvec many) {
    return (vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)many, (__m512bh)_mm512_set1_epi32(one));
}
#else
#define PAIRS 0
#endif

// Without those, most x86 processors can multiply pairs of 16-bit integers instead.
#if ELEMENT_BYTES == 2 && !PAIRS && (LANES == 16 ? defined(__AVX512BW__) : defined(__AVX2__))
#define INT16_PAIRS 1
#else
#define INT16_PAIRS 0
#endif

// The first `count` lanes, for the end of a row. Other lanes read as zero and are not written.
INLINE vec load_some(const element *p, int64_t count) {
    if (count >= LANES) return load(p);
    vec v = {0};
    for (int i = 0; i < count; i++) v[i] = widen(p[i]);
    return v;
}

INLINE vec load_some_floats(const float *p, int64_t count) {
    if (count >= LANES) return *(const vec *)p;
    vec v = {0};
    for (int i = 0; i < count; i++) v[i] = p[i];
    return v;
}

INLINE void store_some(element *p, vec v, int64_t count) {
    if (count >= LANES) store(p, v);
    else for (int i = 0; i < count; i++) p[i] = narrow(v[i]);
}

typedef void (*task_function)(const void *job, int64_t task);
void run_tasks(task_function function, const void *job, int64_t count);
int64_t thread_count(void);
void *thread_memory(int64_t bytes);  // the calling thread's own, aligned to 64 bytes, until its next call

// For kernels that treat each token alone.
#define TASK_TOKENS 32
#define FOR_TASK_TOKENS(job) \
    for (int64_t token = task * TASK_TOKENS; token < MIN((task + 1) * TASK_TOKENS, (job)->tokens); token++)
