// Products with prepacked weights. Each output is summed in input order, so a token's result does not
// depend on what else is in the batch.
//
// Weights lie in panels of 2 * LANES outputs: [panel][input][output]. A bfloat16 panel pairs output i with
// output i + LANES in one 32-bit word, so a shift and a mask widen one load into two vectors. With PAIRS,
// a word holds two successive inputs of one output instead: [panel][input / 2][output][2]. codes.h and
// int8.c describe their own panels.
#pragma once
#include "grid.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 8 : 6)  // two accumulators a row must fit the registers
#define BLOCK_ROWS (12 * TILE_ROWS)      // a block's inputs stay in L2 while panels stream past
#define TALLEST_TILE 12
#define PREFETCH_BYTES 4096

#if PAIRS
typedef element operand;
#define store_operands store
#else
typedef float operand;
#define store_operands(p, v) (*(vec *)(p) = (v))
#endif

typedef struct { const void *values; int64_t value_bytes, count; } input_row;  // of float32 or bfloat16

// Libraries are built apart, so that a model compiles only what it needs. A matrix names their functions.
typedef struct {
    const char *panels;
    int64_t panel_bytes, row_bytes;  // the latter is of a row's operands
    // Makes `x` into one row of the operands of a block of `rows`.
    void (*prepare_row)(input_row x, void *operands, int64_t row, int64_t rows);
    void (*sum_panel)(const char *panel, const void *operands, int64_t rows, int64_t inputs, vec (*sums)[2]);
} matrix;

INLINE void sum_panel_of(const matrix *m, int64_t panel, const void *operands, int64_t rows, int64_t inputs,
                         vec (*sums)[2]) {
    m->sum_panel(m->panels + panel * m->panel_bytes, operands, rows, inputs, sums);
}

INLINE input_row row_of(const void *x, int64_t value_bytes, int64_t inputs, int64_t row) {
    return (input_row){(const char *)x + row * inputs * value_bytes, value_bytes, inputs};
}

// Lanes past the end of the row are zero.
INLINE vec load_inputs(input_row x, int64_t first) {
    if (x.value_bytes == 4) return load_some_floats((const float *)x.values + first, x.count - first);
    const uint16_t *values = (const uint16_t *)x.values + first;
    hvec narrow_values = {0};
    if (first + LANES <= x.count) narrow_values = *(const hvec *)values;
    else NO_UNROLL for (int i = 0; first + i < x.count; i++) narrow_values[i] = values[i];
    return widen_halves(narrow_values);
}

// Where registers allow it, a tile is half as tall again. It has no size between, each of which would be compiled.
INLINE int64_t tile_rows(int64_t left, int64_t usual) {
    int64_t tall = usual == 8 ? TALLEST_TILE : usual;
    if (left <= usual || left == tall) return left;
    return left > 2 * usual ? tall : CEIL_DIV(left, 2);
}

// A block's tiles share the fetching of later weights, so that memory is busy for as long as they compute.
// At each of its steps, a tile fetches from `next` and moves that on by `step`.
typedef struct { const char *next; int64_t step; } fetching;

INLINE fetching share_of_fetching(const char *weights, int64_t steps, int64_t step_bytes, int64_t row,
                                  int64_t tile, int64_t rows) {
    if (tile == rows) return (fetching){weights + PREFETCH_BYTES, step_bytes};
    int32_t before = (int32_t)(step_bytes * row) / (int32_t)rows;
    int32_t through = (int32_t)(step_bytes * (row + tile)) / (int32_t)rows;
    return (fetching){weights + steps * (step_bytes + before), through - before};
}

INLINE void fetch(fetching *ahead, int step_bytes) {
    __builtin_prefetch(ahead->next, 0, 2);
    if (step_bytes > 64) __builtin_prefetch(ahead->next + 64, 0, 2);
    ahead->next += ahead->step;
}
