// Loops that do nothing but read or multiply. Each returns how much it did.
#include <stdint.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
// Enough independent sums to hide an instruction's latency, and few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif

typedef float floats __attribute__((vector_size(BYTES)));
typedef int32_t ints __attribute__((vector_size(BYTES)));

#if defined(__x86_64__)
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))
#else
#define OPAQUE(value) __asm__ volatile("" : "+w"(value))
#endif

// Defines `name`, which returns the multiply-adds that it did. `step` has `depth` of them in each lane.
#define PEAK(name, type, depth, step)                            \
    int64_t name(int64_t repeats) {                              \
        type sums[SUMS], a = {0}, b = {0};                       \
        for (int i = 0; i < SUMS; i++) sums[i] = a;              \
        OPAQUE(b);                                               \
        for (int64_t repeat = 0; repeat < repeats; repeat++) {   \
            _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) { \
                type sum = sums[i];                              \
                OPAQUE(a);                                       \
                sum = (type)(step);                              \
                OPAQUE(sum);                                     \
                sums[i] = sum;                                   \
            }                                                    \
        }                                                        \
        return repeats * SUMS * (BYTES / 4) * depth;             \
    }

PEAK(float32, floats, 1, sum + a * b)

#if defined(__AVX512BF16__)
PEAK(bfloat16, floats, 2, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b))
#endif

#if defined(__AVX512VNNI__)
PEAK(int16, ints, 2, _mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b))
#elif defined(__AVX512BW__)
PEAK(int16, ints, 2, sum + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b))
#elif defined(__AVXVNNI__)
PEAK(int16, ints, 2, _mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b))
#elif defined(__AVX2__) && BYTES == 32
PEAK(int16, ints, 2, sum + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b))
#endif

#if defined(__AVX512VNNI__)
PEAK(int8, ints, 4, _mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b))
#elif defined(__AVX512BW__)
PEAK(int8, ints, 4, sum + (ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), (__m512i)b))
#elif defined(__AVXVNNI__)
PEAK(int8, ints, 4, _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b))
#elif defined(__AVX2__) && BYTES == 32
PEAK(int8, ints, 4, sum + (ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), (__m256i)b))
#elif defined(__ARM_FEATURE_DOTPROD)
PEAK(int8, ints, 4, vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b))
#endif

// Whether the processor has faster ways to multiply than the loops above.
int64_t has_unmeasured_units(void) {
#if defined(__AMX_TILE__) || defined(__AVX512FP16__) || defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC)
    return 1;
#else
    return 0;
#endif
}

// Reads `runs` parts side by side, since a core fetches several runs faster than one. `ahead` is in bytes.
int64_t read_all(const char *memory, int64_t size, int64_t runs, int64_t ahead) {
    ints sum = {0};
    int64_t length = size / runs / 64 * 64;
    for (const char *at = memory; at < memory + length; at += 64)
        for (const char *line = at; line < at + runs * length; line += length) {
            if (ahead) __builtin_prefetch(line + ahead, 0, 2);
            for (int part = 0; part < 64; part += BYTES) sum ^= *(const ints *)(line + part);
        }
    OPAQUE(sum);
    return runs * length;
}
