// Sums over panels of float32 or bfloat16 weights. WEIGHT_BYTES is a build flag.
//
// Operands lie as [chunk][row][input], so that a tile finds all its rows from one address, and a chunk of
// weights stays in L1 for all of a block's tiles.
#include "linear.h"

#define CHUNK 128
#define STEP (1 + PAIRS)  // inputs that one instruction multiplies
#define STEP_BYTES (STEP * PANEL * WEIGHT_BYTES)
#define ROUND (PLANES * STEP)

int64_t row_bytes(int64_t inputs) { return CEIL_DIV(inputs, CHUNK) * CHUNK * sizeof(operand); }

void prepare_row(input_row x, void *operands, int64_t row, int64_t rows) {
    for (int64_t k = 0; k < CEIL_DIV(x.count, ROUND) * ROUND; k += LANES)
        store_operands((operand *)operands + (k / CHUNK * rows + row) * CHUNK + k % CHUNK, load_inputs(x, k));
}

INLINE void add_step(vec *low, vec *high, int rows, const operand *x, const char *w) {
    uvec words = *(const uvec *)w;
#if PAIRS
    UNROLL for (int r = 0; r < rows; r++) {
        low[r] = add_pairs(low[r], *(const pair *)(x + r * CHUNK), words);
        high[r] = add_pairs(high[r], *(const pair *)(x + r * CHUNK), ((const uvec *)w)[1]);
    }
#else
    vec w_low = (vec)(WEIGHT_BYTES == 2 ? words << 16 : words);
    vec w_high = WEIGHT_BYTES == 2 ? (vec)(words & 0xffff0000) : ((const vec *)w)[1];
    UNROLL for (int r = 0; r < rows; r++) low[r] += x[r * CHUNK] * w_low, high[r] += x[r * CHUNK] * w_high;
#endif
}

INLINE void add_tile(vec (*sums)[2], int rows, const operand *x, walk w) {
    vec low[TALLEST_TILE], high[TALLEST_TILE];
    UNROLL for (int r = 0; r < rows; r++) low[r] = sums[r][0], high[r] = sums[r][1];
    for (; w.rounds; w.rounds--, w.weights += STEP_BYTES, w.later += w.later_step) {
        int64_t plane = 0;
        NO_UNROLL for (const operand *end = x + ROUND; x != end; x += STEP, plane += w.plane_bytes) {
            prefetch_step(w.later + plane, STEP_BYTES);
            add_step(low, high, rows, x, w.weights + plane);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
}

// Constant tile sizes let the compiler keep the accumulators in registers.
#define TILE_CASE(n) case n: add_tile(sums + row, n, x + row * CHUNK, w); break;

void sum_panel(const matrix *m, int64_t panel, const operand_block *block, vec (*sums)[2]) {
    const char *chunk = m->panels + panel * m->panel_bytes;
    const int64_t rows = block->rows, inputs = block->inputs;
    memset(sums, 0, rows * sizeof *sums);
    for (int64_t first = 0; first < inputs; first += CHUNK, chunk += CHUNK / ROUND * STEP_BYTES) {
        const operand *x = (const operand *)block->operands + first * rows;
        int64_t rounds = CEIL_DIV(MIN(inputs - first, CHUNK), ROUND);
        for (int64_t row = 0, tile; row < rows; row += tile) {
            tile = tile_rows(rows - row, TILE_ROWS);
            walk w = plan_walk(m, chunk, rounds, STEP_BYTES, row, tile, rows);
            prefetch_wanted(block, first / CHUNK, row, tile);
            switch (tile) {
                TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
#if TILE_ROWS == 8
                TILE_CASE(7) TILE_CASE(8) TILE_CASE(12)
#endif
            }
        }
    }
}
