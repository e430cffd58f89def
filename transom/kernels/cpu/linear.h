// Products with prepacked weights. Each output is summed in input order, so a token's result does not
// depend on what else is in the batch.
//
// Weights lie in panels of 2 * LANES outputs: [panel][input][output]. A bfloat16 panel pairs output i with
// output i + LANES in one 32-bit word, so a shift and a mask widen one load into two vectors. With PAIRS,
// a word holds two successive inputs of one output instead: [panel][input / 2][output][2]. codes.h and
// integer_panels.h describe their own panels.
//
// A core reads several runs of memory faster than one. So, but for codes.h, a panel's steps of input are
// dealt in rounds to PLANES parts of the matrix: [plane][panel][round][step's weights].
#pragma once
#include "grid.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 8 : 6)  // two accumulators a row must fit the registers
#define BLOCK_ROWS (12 * TILE_ROWS)      // a block's inputs stay in L2 while panels stream past
#define TALLEST_TILE 12
#define PLANES 8
#define PLANE_AHEAD 768  // bytes, for a block of one tile

#if PAIRS
typedef element operand;
#define store_operands store
#else
typedef float operand;
#define store_operands(p, v) (*(vec *)(p) = (v))
#endif

typedef struct { const void *values; int64_t value_bytes, count; } input_row;  // of float32 or bfloat16

// What one panel is multiplied by.
typedef struct {
    const void *operands;
    int64_t rows, inputs;
    // Lines that the caller needs next, for the first row. Null ones end the list.
    const void *wanted[4];
    int64_t wanted_row_bytes;
} operand_block;

// Libraries are built apart, so that a model compiles only what it needs. A matrix names their functions.
typedef struct matrix {
    const char *panels;
    int64_t plane_bytes, panel_bytes;  // the latter is of a panel within one plane
    int64_t row_bytes;                 // of a row's operands
    // Makes `x` into one row of the operands of a block of `rows`.
    void (*prepare_row)(input_row x, void *operands, int64_t row, int64_t rows);
    void (*sum_panel)(const struct matrix *m, int64_t panel, const operand_block *x, vec (*sums)[2]);
} matrix;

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

// Where registers allow it, a tile is half as tall again. No size between is compiled.
INLINE int64_t tile_rows(int64_t left, int64_t usual) {
    int64_t tall = usual == 8 ? TALLEST_TILE : usual;
    if (left <= usual || left == tall) return left;
    return left > 2 * usual ? tall : CEIL_DIV(left, 2);
}

// A tile's way through a chunk of weights. In each round it also prefetches at `later`, in every plane.
typedef struct { const char *weights, *later; int64_t plane_bytes, rounds, later_step; } walk;

// A block's tiles share the fetching of the next chunk, so that memory is busy for as long as they compute.
INLINE walk plan_walk(const matrix *m, const char *weights, int64_t rounds, int64_t step_bytes, int64_t row,
                      int64_t tile, int64_t rows) {
    if (tile == rows) return (walk){weights, weights + PLANE_AHEAD, m->plane_bytes, rounds, step_bytes};
    int32_t before = (int32_t)(step_bytes * row) / (int32_t)rows;
    int32_t through = (int32_t)(step_bytes * (row + tile)) / (int32_t)rows;
    const char *later = weights + rounds * (step_bytes + before);
    return (walk){weights, later, m->plane_bytes, rounds, through - before};
}

// Each chunk prefetches one of the wanted lines for a tile's rows.
INLINE void prefetch_wanted(const operand_block *x, int64_t chunk, int64_t row, int64_t tile) {
    if (chunk >= 4 || !x->wanted[chunk]) return;
    NO_UNROLL for (int64_t r = row; r < row + tile; r++)
        __builtin_prefetch((const char *)x->wanted[chunk] + r * x->wanted_row_bytes, 0, 2);
}

INLINE void prefetch_step(const char *later, int step_bytes) {
    UNROLL for (int line = 0; line < step_bytes; line += 64) __builtin_prefetch(later + line, 0, 3);
}
