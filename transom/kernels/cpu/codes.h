// How FP8 and 4-bit weights lie in a panel, and how they are read. CODING and SCALES are build flags.
//
// A panel is a run of groups of inputs. A group is a scale for each output, and then its codes, in quads of
// four inputs. Only the last group may be short. Every level is exact in bfloat16, so byte look-ups turn a
// quad into four lines, which are vectors of a bfloat16 panel as linear.h describes it.
#pragma once
#include "linear.h"

#define FP8 1
#define FP4 2
#define INT4 3

#define POWERS_OF_TWO 1
#define BFLOAT16 2
#define FLOAT16 3
#define FLOAT32 4

#define CODE_BITS (CODING == FP8 ? 8 : 4)
#define GROUP (CODING == FP8 ? 128 : 32)
#define SCALE_BYTES (SCALES == POWERS_OF_TWO ? 1 : SCALES == FLOAT32 ? 4 : 2)
#define CODE_BYTES(inputs) ((inputs) * (PANEL * CODE_BITS / 8))
#define GROUP_BYTES (PANEL * SCALE_BYTES + CODE_BYTES(GROUP))

typedef uint8_t bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));

// These work within each 16 bytes. `look_up` may give anything for an index above 15. `join_first` and
// `join_last` make 16-bit words from the first or last eight bytes of each operand.
#if LANES == 16 && defined(__AVX512BW__)
#define X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif LANES == 8 && defined(__AVX2__)
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#elif LANES == 4 && defined(__SSSE3__)
#define X86(name, a, b) _mm_##name((__m128i)(a), (__m128i)(b))
#endif

#if defined(X86)
#include <immintrin.h>
INLINE bytes look_up(bytes table, bytes at) { return (bytes)X86(shuffle_epi8, table, at); }
INLINE uvec join_first(bytes low, bytes high) { return (uvec)X86(unpacklo_epi8, low, high); }
INLINE uvec join_last(bytes low, bytes high) { return (uvec)X86(unpackhi_epi8, low, high); }
#elif defined(__aarch64__)
#include <arm_neon.h>
INLINE bytes look_up(bytes table, bytes at) { return (bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)at); }
INLINE uvec join_first(bytes low, bytes high) { return (uvec)vzip1q_u8((uint8x16_t)low, (uint8x16_t)high); }
INLINE uvec join_last(bytes low, bytes high) { return (uvec)vzip2q_u8((uint8x16_t)low, (uint8x16_t)high); }
#else
static __attribute__((noinline)) bytes look_up(bytes table, bytes at) {
    for (int i = 0; i < 4 * LANES; i++) at[i] = table[at[i] & 15];
    return at;
}
static __attribute__((noinline)) uvec join(bytes low, bytes high, int first) {
    bytes words = {0};
    for (int i = 0; i < 4 * LANES; i++) words[i] = (i % 2 ? high : low)[i / 16 * 16 + first + i % 16 / 2];
    return (uvec)words;
}
#define join_first(low, high) join(low, high, 0)
#define join_last(low, high) join(low, high, 8)
#endif

#if LANES == 16
#define TABLE(...) ((bytes){__VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__})
#elif LANES == 8
#define TABLE(...) ((bytes){__VA_ARGS__, __VA_ARGS__})
#else
#define TABLE(...) ((bytes){__VA_ARGS__})
#endif

// The two bytes of each level in bfloat16.
#if CODING == FP4  // 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives
#define HIGH_BYTES \
    TABLE(0, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40, 0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0)
#define LOW_BYTES TABLE(0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0, 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0)
#elif CODING == INT4  // -8 to 7
#define HIGH_BYTES \
    TABLE(0xc1, 0xc0, 0xc0, 0xc0, 0xc0, 0xc0, 0xc0, 0xbf, 0, 0x3f, 0x40, 0x40, 0x40, 0x40, 0x40, 0x40)
#define LOW_BYTES TABLE(0, 0xe0, 0xc0, 0xa0, 0x80, 0x40, 0, 0x80, 0, 0x80, 0, 0x40, 0x80, 0xa0, 0xc0, 0xe0)
#else  // only the subnormals, 0 to 7 times 2^-9
#define HIGH_BYTES TABLE(0, 0x3b, 0x3b, 0x3b, 0x3c, 0x3c, 0x3c, 0x3c, 0, 0, 0, 0, 0, 0, 0, 0)
#define LOW_BYTES TABLE(0, 0, 0x80, 0xc0, 0, 0x20, 0x40, 0x60, 0, 0, 0, 0, 0, 0, 0, 0)
#endif

INLINE void read_quad(const char *quad, uvec lines[4]) {
    UNROLL for (int half = 0; half < 2; half++) {
#if CODING == FP8
        bytes codes = ((const bytes *)quad)[half], size = codes & 0x7f;
        // A normal code keeps its bits, four places up, and 120 is added to its exponent.
        bytes tiny = (bytes)((signed_bytes)size < 8);
        bytes high = (look_up(HIGH_BYTES, size) & tiny) | (((size >> 4) + 0x3c) & ~tiny) | (codes & 0x80);
        bytes low = (look_up(LOW_BYTES, size) & tiny) | ((bytes)((uvec)size << 4) & 0xf0 & ~tiny);
#else
        bytes codes = (bytes)(*(const uvec *)quad >> 4 * half) & 15;
        bytes high = look_up(HIGH_BYTES, codes), low = look_up(LOW_BYTES, codes);
#endif
        lines[2 * half] = join_first(low, high), lines[2 * half + 1] = join_last(low, high);
    }
}

// Whose code `read_quad` expects in a byte of a quad's first or second half, which is a vector or a nibble.
typedef struct { int output, input; } place;

INLINE place place_of(int half, int byte) {
    int line = 2 * half + byte % 16 / 8, word = byte / 16 * 8 + byte % 8;
    if (PAIRS) return (place){line % 2 * LANES + word / 2, line / 2 * 2 + word % 2};
    return (place){word % 2 * LANES + word / 2, line};
}

INLINE vec read_scales(const char *scales) {
#if SCALES == POWERS_OF_TWO
    typedef uint8_t exponents __attribute__((vector_size(LANES), aligned(1), may_alias));
    hvec widened = __builtin_convertvector(*(const exponents *)scales, hvec);
    uvec bits = __builtin_convertvector(widened, uvec) << 23;
    return choose(bits == 0, splat(0x1p-127f), (vec)bits);
#elif SCALES == BFLOAT16
    return (vec)(__builtin_convertvector(*(const hvec *)scales, uvec) << 16);
#elif SCALES == FLOAT16
    uvec bits = __builtin_convertvector(*(const hvec *)scales, uvec);
    ivec size = (ivec)bits & 0x7fff;
    vec normal = (vec)(((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000));
    vec value = choose(size < 0x400, __builtin_convertvector(size, vec) * 0x1p-24f, normal);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
#else
    return *(const vec *)scales;
#endif
}
