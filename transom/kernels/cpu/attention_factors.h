// What attention multiplies. A factor has 32 bits, and is one of:
//
// - a float;
// - two bfloat16, if the processor has PAIRS;
// - two 16-bit integers, with INTEGERS. Each query, key, value and run of weights is scaled by itself.
//
// A run's keys and values become factors once for all of a block's rows. Keys are transposed on the way, so
// that lanes run across keys and each score is summed along the head.
#pragma once
#include "attention.h"

#define PER_FACTOR (INTEGERS || PAIRS ? 2 : 1)
#define CHUNK_VECTORS (2 / PER_FACTOR)
#define KEY_FACTORS (KEY_CHUNKS * CHUNK / PER_FACTOR)
#define INTEGER_SIZE 32000.0f  // a line's Euclidean length, or the sum of weights, so that no sum overflows
#define FETCHED_PARTS (KEY_DIM * sizeof(stored) < 256 ? 2 : 4)  // parts under 4 KiB gain nothing
#define TINY 1e-30f

typedef uint32_t factor __attribute__((may_alias));

#if INTEGERS
typedef ivec sums;
INLINE vec as_floats(sums s) { return __builtin_convertvector(s, vec); }

INLINE sums add_products(sums sum, uvec one, uvec many) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(one), "v"(many));
    return sum;
#else
    ivec products;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(one), "v"(many));
    return sum + products;
#endif
}

INLINE uvec pair_up(vec low, vec low_gain, vec high, vec high_gain) {
    return ((uvec)(low * low_gain + ROUNDER) & 0xffff) | (uvec)(high * high_gain + ROUNDER) << 16;
}
#else
typedef vec sums;
INLINE vec as_floats(sums s) { return s; }

INLINE sums add_products(sums sum, uvec one, uvec many) {
#if PAIRS
    return add_pairs(sum, one[0], many);
#else
    return sum + (vec)one * (vec)many;
#endif
}

INLINE uvec pair_up(vec low, vec low_gain, vec high, vec high_gain) {
    return (uvec)low >> 16 | ((uvec)high & 0xffff0000);
}
#endif

// The keys of one run that some rows see. The others are zeros here, so the pool may hold anything there.
typedef struct {
    const stored *keys[RUN_KEYS], *values[RUN_KEYS];
    int32_t position, first_row, end_row;
    reach seen;  // from `position`
} run;

// Memory takes longer than a few rows' arithmetic, so the next run is fetched in pieces all through this one.
// It comes faster from several places at once, so the run's parts take turns.
typedef struct { const run *next; int32_t keys_at_once, turn; } fetcher;

INLINE void fetch(fetcher *f) {
    for (int32_t end = MIN(f->turn + f->keys_at_once, RUN_KEYS); f->turn < end; f->turn++) {
        uint32_t turn = f->turn;
        int32_t j = turn % FETCHED_PARTS * (RUN_KEYS / FETCHED_PARTS) + turn / FETCHED_PARTS;
        if (j < f->next->seen.begin || j >= f->next->seen.end) continue;
        const char *key = (const char *)f->next->keys[j], *value = (const char *)f->next->values[j];
        for (size_t at = 0; at < KEY_DIM * sizeof(stored); at += 64) __builtin_prefetch(key + at);
        for (size_t at = 0; at < VALUE_DIM * sizeof(stored); at += 64) __builtin_prefetch(value + at);
    }
}

typedef struct { _Alignas(64) uvec factors[KEY_FACTORS / LANES]; } query;

// Two keys that share a factor of weights are LANES apart.
typedef struct {
    _Alignas(64) uvec keys[KEY_FACTORS][RUN_VECTORS];
    uvec converted_values[RUN_KEYS / PER_FACTOR][VALUE_VECTORS];
    vec key_scales[RUN_VECTORS], value_scales[RUN_VECTORS];  // of integers
    const uvec *values;
} run_factors;

// Whether a run's values are factors already, and lie together.
INLINE int is_ready_as_stored(const batch *b) {
    return sizeof(stored) == 4 && !INTEGERS && VALUE_DIM % CHUNK == 0 && b->page_size % RUN_KEYS == 0;
}

INLINE vec squares_of(const element *line, int size) {
    vec squares = {0};
    for (int i = 0; i < CEIL_DIV(size, CHUNK); i++) {
        chunk c = load_chunk(line, size, i);
        squares += c.first * c.first;
        squares += c.second * c.second;
    }
    return squares;
}

// What one unit of the integers is worth.
INLINE vec scale_for(vec squares) {
#if INTEGERS
    __asm__("vsqrtps %1, %0" : "=v"(squares) : "v"(squares + TINY));
#endif
    return squares * (1 / INTEGER_SIZE);
}

// The scales of LANES lines, one to a lane.
INLINE vec scales_of(const element *const *lines, int size) {
    vec squares[LANES];
    for (int i = 0; i < LANES; i++) squares[i] = squares_of(lines[i], size);
    transpose(squares);
    UNROLL for (int i = 1; i < LANES; i++) squares[0] += squares[i];
    return scale_for(squares[0]);
}

// One vector of a query's or a key's factors.
INLINE uvec head_factors(const element *line, int index, float gain) {
    chunk c = load_chunk(line, KEY_DIM, index / CHUNK_VECTORS);
    if (PER_FACTOR == 2) return pair_up(c.first, splat(gain), c.second, splat(gain));
    return (uvec)(index % 2 ? c.second : c.first);
}

// Returns the scale of the factors.
INLINE float read_query(const element *line, query *q) {
    float scale = INTEGERS ? scale_for(spread_sum(squares_of(line, KEY_DIM)))[0] : 1;
    for (int i = 0; i < KEY_FACTORS / LANES; i++) q->factors[i] = head_factors(line, i, 1 / scale);
    return scale;
}

NO_INLINE void read_keys(const run *r, run_factors *to, fetcher *f) {
    for (int v = 0; v < RUN_VECTORS; v++) {
        if (r->seen.end <= v * LANES || r->seen.begin >= (v + 1) * LANES) {
            for (int d = 0; d < KEY_FACTORS; d++) to->keys[d][v] = (uvec){0};
            to->key_scales[v] = splat(0);
            continue;
        }
        element widened[LANES][KEY_DIM];
        const element *lines[LANES];
        for (int i = 0; i < LANES; i++) lines[i] = read_kv(r->keys[v * LANES + i], widened[i], KEY_DIM);
        vec gains = {0};
        if (INTEGERS) gains = 1 / (to->key_scales[v] = scales_of(lines, KEY_DIM));
        NO_UNROLL for (int index = 0; index < KEY_FACTORS / LANES; index++) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = (vec)head_factors(lines[i], index, gains[i]);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) to->keys[index * LANES + i][v] = (uvec)square[i];
            fetch(f);
        }
    }
}

// The factors of weights that cover these keys.
INLINE reach weight_factors(reach keys) {
    return PER_FACTOR == 1 ? keys : (reach){keys.begin / CHUNK * LANES, CEIL_DIV(keys.end, CHUNK) * LANES};
}

NO_INLINE void read_values(const run *r, run_factors *to, fetcher *f) {
    to->values = to->converted_values[0];
    for (int v = 0; v < RUN_VECTORS; v += PER_FACTOR) {
        vec gains[PER_FACTOR] = {0};
        for (int i = 0; i < PER_FACTOR; i++) to->value_scales[v + i] = splat(0);
        if (r->seen.end <= v * LANES || r->seen.begin >= (v + PER_FACTOR) * LANES) continue;
        element widened[PER_FACTOR * LANES][VALUE_DIM];
        const element *lines[PER_FACTOR * LANES];
        for (int i = 0; i < PER_FACTOR * LANES; i++)
            lines[i] = read_kv(r->values[v * LANES + i], widened[i], VALUE_DIM);
        for (int i = 0; INTEGERS && i < PER_FACTOR; i++)
            gains[i] = 1 / (to->value_scales[v + i] = scales_of(lines + i * LANES, VALUE_DIM));
        NO_UNROLL for (int i = 0; i < LANES; i++) {
            uvec *factors = to->converted_values[v / PER_FACTOR * LANES + i];
            for (int index = 0; index < VALUE_CHUNKS; index++) {
                chunk low = load_chunk(lines[i], VALUE_DIM, index);
#if PER_FACTOR == 2
                chunk high = load_chunk(lines[i + LANES], VALUE_DIM, index);
                vec low_gain = splat(gains[0][i]), high_gain = splat(gains[1][i]);
                factors[2 * index] = pair_up(low.first, low_gain, high.first, high_gain);
                factors[2 * index + 1] = pair_up(low.second, low_gain, high.second, high_gain);
#else
                factors[2 * index] = (uvec)low.first, factors[2 * index + 1] = (uvec)low.second;
#endif
            }
        }
        fetch(f);
    }
}

// Turns some rows' weights for a run into factors, in place, and gives the scales of their products with
// values. Each stage takes all the rows, since one row's steps only wait for each other.
INLINE void pair_weights(vec (*weights)[RUN_VECTORS], int32_t rows, const run_factors *kv, float *scales) {
    float gains[TILE_ROWS] = {0};
    NO_UNROLL for (int i = 0; INTEGERS && i < rows; i++) {
        vec sum = splat(TINY);
        UNROLL for (int v = 0; v < RUN_VECTORS; v++) sum += weights[i][v] *= kv->value_scales[v];
        float total = spread_sum(sum)[0];
        scales[i] = total * (1 / INTEGER_SIZE), gains[i] = INTEGER_SIZE / total;
    }
    NO_UNROLL for (int i = 0; PER_FACTOR == 2 && i < rows; i++)
        UNROLL for (int v = 0; v < RUN_VECTORS; v += 2) {
            uint32_t half = INTEGERS ? 0 : 0x8000;  // so that bfloat16 is rounded
            vec low = (vec)((uvec)weights[i][v] + half), high = (vec)((uvec)weights[i][v + 1] + half);
            weights[i][v / 2] = (vec)pair_up(low, splat(gains[i]), high, splat(gains[i]));
        }
}
