// Sums over panels of float32 or bfloat16 weights. WEIGHT_BYTES is a build flag.
//
// Operands lie as [chunk][row][input], so that a tile finds all its rows from one address, and a chunk of
// weights stays in L1 for all of a block's tiles.
#include "linear.h"

#define CHUNK 128
#define STEP (1 + PAIRS)  // inputs that one instruction multiplies
#define STEP_BYTES (STEP * PANEL * WEIGHT_BYTES)

int64_t row_bytes(int64_t inputs) { return CEIL_DIV(inputs, CHUNK) * CHUNK * sizeof(operand); }

void prepare_row(input_row x, void *operands, int64_t row, int64_t rows) {
    for (int64_t k = 0; k < x.count; k += LANES)
        store_operands((operand *)operands + (k / CHUNK * rows + row) * CHUNK + k % CHUNK, load_inputs(x, k));
}

INLINE void add_tile(vec (*sums)[2], int rows, const operand *x, const char *w, int64_t steps, fetching ahead) {
    vec low[TALLEST_TILE], high[TALLEST_TILE];
    UNROLL for (int r = 0; r < rows; r++) low[r] = sums[r][0], high[r] = sums[r][1];
    NO_UNROLL for (const char *end = w + steps * STEP_BYTES; w < end; w += STEP_BYTES, x += STEP) {
        fetch(&ahead, STEP_BYTES);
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
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
}

// Constant tile sizes let the compiler keep the accumulators in registers.
#define TILE_CASE(n) case n: add_tile(sums + row, n, x + row * CHUNK, panel, steps, ahead); break;

void sum_panel(const char *panel, const void *operands, int64_t rows, int64_t inputs, vec (*sums)[2]) {
    memset(sums, 0, rows * sizeof *sums);
    for (int64_t first = 0; first < inputs; first += CHUNK, panel += CHUNK / STEP * STEP_BYTES) {
        const operand *x = (const operand *)operands + first * rows;
        int64_t steps = CEIL_DIV(MIN(inputs - first, CHUNK), STEP);
        for (int64_t row = 0, tile; row < rows; row += tile) {
            tile = tile_rows(rows - row, TILE_ROWS);
            fetching ahead = share_of_fetching(panel, steps, STEP_BYTES, row, tile, rows);
            switch (tile) {
                TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
#if TILE_ROWS == 8
                TILE_CASE(7) TILE_CASE(8) TILE_CASE(12)
#endif
            }
        }
    }
}
