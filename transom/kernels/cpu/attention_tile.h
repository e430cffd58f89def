// The arithmetic of attention: a few rows against one run. Rows never mix, and a finite key that a row does
// not see adds exactly nothing to it.
#pragma once
#include "attention_factors.h"

#ifdef __aarch64__
#define TILE_VECTORS 4
#else
#define TILE_VECTORS (LANES == 16 ? 4 : 2)  // with 16 registers, only two fit for each row
#endif
#define VALUE_TILE_VECTORS (VALUE_VECTORS % TILE_VECTORS ? 2 : TILE_VECTORS)
#define STEPS_PER_FETCH 16
#define PRODUCTS_PER_ROW (KEY_FACTORS * RUN_VECTORS + RUN_KEYS / PER_FACTOR * VALUE_VECTORS)
#define FETCHES_PER_TILE CEIL_DIV(PRODUCTS_PER_ROW, TILE_VECTORS * STEPS_PER_FETCH)
#define NO_SCORE -1e30f   // finite, so that a row which has seen no key yet stays free of NaN
#define PEAK_SLACK 16.0f  // scores may pass the peak by this much, so it seldom has to be found again
#define EACH_SUM UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < vectors; v++)

typedef struct {
    _Alignas(64) vec scores[TILE_ROWS][RUN_VECTORS];  // then their weights, and then the factors of those
    float weight_scales[TILE_ROWS];
    const query *queries;
    const float *query_scales;
    const reach *reaches;
    row_state *states;
    int32_t rows;
} tile;

// held[i][v] += the sum over `steps`, in order, of left[i, step] * right[step, v].
INLINE void multiply(sums (*held)[TILE_VECTORS], int rows, int vectors, const factor *left, int left_stride,
                     const uvec *right, int right_stride, reach steps, fetcher *f) {
    for (int64_t step = steps.begin; step < steps.end;) {
        fetch(f);
        NO_UNROLL for (int64_t end = MIN(step + STEPS_PER_FETCH, steps.end); step < end; step++) {
            uvec line[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) line[v] = right[step * right_stride + v];
            EACH_SUM held[i][v] = add_products(held[i][v], left[i * left_stride + step] + (uvec){0}, line[v]);
        }
    }
}

INLINE void score_rows(int rows, tile *t, const run_factors *kv, fetcher *f) {
    enum { vectors = TILE_VECTORS };
    NO_UNROLL for (int first = 0; first < RUN_VECTORS; first += vectors) {
        sums held[TILE_ROWS][TILE_VECTORS];
        EACH_SUM held[i][v] = (sums){0};
        multiply(held, rows, vectors, (const factor *)t->queries, sizeof(query) / sizeof(factor),
                 kv->keys[0] + first, RUN_VECTORS, (reach){0, KEY_FACTORS}, f);
        EACH_SUM {
            vec score = as_floats(held[i][v]) * t->query_scales[i];
            if (INTEGERS) score *= kv->key_scales[first + v];
            t->scores[i][first + v] = score;
        }
    }
}

INLINE void add_values_to_rows(int rows, tile *t, const run_factors *kv, reach steps, fetcher *f) {
    enum { vectors = VALUE_TILE_VECTORS };
    row_state *states = t->states;
    NO_UNROLL for (int first = 0; first < VALUE_VECTORS; first += vectors) {
        sums held[TILE_ROWS][TILE_VECTORS];
        EACH_SUM held[i][v] = INTEGERS ? (sums){0} : (sums)states[i].out[first + v];
        multiply(held, rows, vectors, (const factor *)t->scores, RUN_KEYS, kv->values + first, VALUE_VECTORS,
                 steps, f);
        EACH_SUM {
            if (INTEGERS) states[i].out[first + v] += as_floats(held[i][v]) * t->weight_scales[i];
            else states[i].out[first + v] = as_floats(held[i][v]);
        }
    }
}

// Each count of rows gets loops of its own, in which every sum has a register.
#define WITH_CONSTANT_ROWS(function, t, ...) \
    switch (t->rows) { \
        case 1: function(1, t, __VA_ARGS__); break; \
        case 2: function(2, t, __VA_ARGS__); break; \
        case 3: function(3, t, __VA_ARGS__); break; \
        case 4: function(4, t, __VA_ARGS__); break; \
        default: function(TILE_ROWS, t, __VA_ARGS__); \
    }

// No tile has five rows, and none is left with so few that its sums wait for each other.
INLINE int32_t next_tile_rows(int32_t left) {
    return left == 5 ? 3 : left == 7 || left == 8 ? 4 : MIN(left, TILE_ROWS);
}

NO_INLINE void score(tile *t, const run_factors *kv, fetcher *f) { WITH_CONSTANT_ROWS(score_rows, t, kv, f) }

NO_INLINE void add_values(tile *t, const run_factors *kv, reach steps, fetcher *f) {
    WITH_CONSTANT_ROWS(add_values_to_rows, t, kv, steps, f)
}

// Returns the keys of the run that some row sees.
INLINE reach hide_unseen(tile *t, int32_t position) {
    reach any = {RUN_KEYS, 0};
    for (int i = 0; i < t->rows; i++) {
        reach seen = {MAX(t->reaches[i].begin - position, 0), MIN(t->reaches[i].end - position, RUN_KEYS)};
        any = (reach){MIN(any.begin, seen.begin), MAX(any.end, seen.end)};
        if (seen.end - seen.begin == RUN_KEYS) continue;
        NO_UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
            ivec key = lane_numbers() + v * LANES;
            ivec is_seen = (key >= seen.begin) & (key < seen.end);
            t->scores[i][v] = choose(is_seen, t->scores[i][v], splat(-INFINITY));
        }
    }
    return any;
}

INLINE void raise_peak(row_state *s, float peak) {
    if (s->peak != NO_SCORE) {
        vec decay = power_of_two(splat(s->peak - peak));
        for (int v = 0; v < VALUE_VECTORS; v++) s->out[v] *= decay;
        s->total *= decay;
    }
    s->peak = peak;
}

NO_INLINE void weigh(tile *t, const run_factors *kv) {
    NO_UNROLL for (int i = 0; i < t->rows; i++) {
        row_state *s = t->states + i;
        vec top = t->scores[i][0];
        UNROLL for (int v = 1; v < RUN_VECTORS; v++) top = maximum(top, t->scores[i][v]);
        if (any_above(top, s->peak + PEAK_SLACK)) raise_peak(s, spread_maximum(top)[0]);
    }
    NO_UNROLL for (int i = 0; i < t->rows; i++) {
        row_state *s = t->states + i;
        vec *scores = t->scores[i], total = s->total, peak = splat(s->peak);
        UNROLL for (int v = 0; v < RUN_VECTORS; v++) total += scores[v] = power_of_two(scores[v] - peak);
        s->total = total;
    }
    pair_weights(t->scores, t->rows, kv, t->weight_scales);
}

INLINE void attend_tile(tile *t, int32_t position, const run_factors *kv, fetcher *f) {
    score(t, kv, f);
    reach seen = hide_unseen(t, position);
    weigh(t, kv);
    add_values(t, kv, weight_factors(seen), f);
}

INLINE void empty_state(row_state *s) {
    UNROLL for (int v = 0; v < VALUE_VECTORS; v++) s->out[v] = splat(0);
    s->total = splat(0), s->peak = NO_SCORE;
}

NO_INLINE void empty_states(row_state *states, int32_t rows) {
    for (int32_t row = 0; row < rows; row++) empty_state(states + row);
}

// Moves each row's next segment into those before it. An empty one changes nothing.
NO_INLINE void merge(row_state *earlier, row_state *next, int32_t rows) {
    for (row_state *s = earlier; s < earlier + rows; s++, next++) {
        if (next->peak > s->peak + PEAK_SLACK) raise_peak(s, next->peak);
        vec share = power_of_two(splat(next->peak - s->peak));
        for (int v = 0; v < VALUE_VECTORS; v++) s->out[v] += next->out[v] * share;
        s->total += next->total * share;
        empty_state(next);
    }
}
