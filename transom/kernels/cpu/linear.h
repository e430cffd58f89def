// Products with prepacked weights. Each output is summed in input order, so a token's result does not
// depend on what else is in the batch.
//
// Weights lie in panels of 2 * LANES outputs: [panel][input][output]. A bfloat16 panel pairs output i with
// output i + LANES in one 32-bit word, so a shift and a mask widen one load into two vectors. With PAIRS,
// a word holds two successive inputs of one output instead: [panel][input / 2][output][2].
#pragma once
#include "simd.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 8 : 6)  // two accumulators a row must fit the registers
#define BLOCK_ROWS (12 * TILE_ROWS)      // a block's inputs stay in L2 while panels stream past
#define TASK_PANELS 2
#define PREFETCH_BYTES 4096

#if PAIRS
typedef element operand;
#define store_operands store
#define as_operand(x) (x)
#else
typedef float operand;
#define store_operands(p, v) (*(vec *)(p) = (v))
#define as_operand widen
#endif

typedef struct product product;

// Libraries are built apart, so that a model compiles only what it needs. A matrix names their functions.
typedef struct {
    const char *panels;
    int64_t panel_bytes, weight_bytes;
    // From linear.c: one panel's outputs for the block of rows from `first_row`, on the calling thread.
    void (*multiply_panel)(const product *p, int64_t first_row, int64_t panel);
    // For panels of FP8 or 4-bit codes, `sum_panel` from the build of coded.c that reads them.
    void (*sum_coded)(const char *panel, const operand *x, int64_t rows, int64_t inputs, vec (*sums)[2]);
} matrix;

INLINE matrix from_panel(matrix m, int64_t panel) { return m.panels += panel * m.panel_bytes, m; }

struct product {
    const operand *x;
    matrix weights;
    int64_t rows, inputs, outputs;
    const element *bias, *residual;
    element *out;
    float *sums;  // if given, takes the bare sums in place of `out`; `outputs` must then be whole panels
};
