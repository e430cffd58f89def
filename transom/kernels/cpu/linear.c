// The product that linear.h describes.
#include "linear.h"

#define PREFETCH_BYTES 4096

int64_t panel_width(void) { return PANEL; }

INLINE void finish_row(const product *p, int64_t row, int64_t column, vec sum) {
    int64_t count = p->outputs - column, at = row * p->outputs + column;
    if (p->sums) {
        *(vec *)(p->sums + at) = sum;
        return;
    }
    if (p->bias) sum += load_some(p->bias + column, count);
    if (p->residual) sum += load_some(p->residual + at, count);
    store_some(p->out + at, sum, count);
}

INLINE void multiply_tile(const product *p, int64_t row, int64_t panel, int rows, int weight_bytes) {
    const int64_t inputs = p->inputs;
    const float *x = p->x + row * inputs;
    const char *w = p->weights + panel * inputs * PANEL * weight_bytes;
    // A panel's first tile waits on memory, so later tiles fetch the next panel while they compute.
    const int64_t ahead = row % BLOCK_ROWS ? inputs * PANEL * weight_bytes : PREFETCH_BYTES;
    vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
    for (int64_t k = 0; k < inputs; k++, w += PANEL * weight_bytes) {
        __builtin_prefetch(w + ahead, 0, 2);
        if (PANEL * weight_bytes > 64) __builtin_prefetch(w + ahead + 64, 0, 2);
        uvec words = *(const uvec *)w;
        vec w_low = (vec)(weight_bytes == 2 ? words << 16 : words);
        vec w_high = weight_bytes == 2 ? (vec)(words & 0xffff0000) : ((const vec *)w)[1];
        UNROLL for (int r = 0; r < rows; r++) {
            low[r] += x[r * inputs + k] * w_low;
            high[r] += x[r * inputs + k] * w_high;
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        finish_row(p, row + r, panel * PANEL, low[r]);
        finish_row(p, row + r, panel * PANEL + LANES, high[r]);
    }
}

// Constant tile sizes let the compiler keep the accumulators in registers.
#define TILE_CASE(n)                                                  \
    case n:                                                           \
        if (p->weight_bytes == 2) multiply_tile(p, row, panel, n, 2); \
        else multiply_tile(p, row, panel, n, 4);                      \
        break;

void multiply_panel(const product *p, int64_t first_row, int64_t panel) {
    int64_t end_row = MIN(first_row + BLOCK_ROWS, p->rows);
    for (int64_t row = first_row; row < end_row; row += TILE_ROWS)
        switch (MIN(end_row - row, TILE_ROWS)) {
            TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
#if TILE_ROWS == 8
            TILE_CASE(7) TILE_CASE(8)
#endif
        }
}

static void multiply_block(const void *job, int64_t task) {
    const product *p = job;
    int64_t panels = CEIL_DIV(p->outputs, PANEL), groups = CEIL_DIV(panels, TASK_PANELS);
    int64_t first_panel = task % groups * TASK_PANELS;
    for (int64_t panel = first_panel; panel < MIN(first_panel + TASK_PANELS, panels); panel++)
        multiply_panel(p, task / groups * BLOCK_ROWS, panel);
}

void multiply(const product *p) {
    run_tasks(multiply_block, p, CEIL_DIV(p->rows, BLOCK_ROWS) * CEIL_DIV(p->outputs, PANEL * TASK_PANELS));
}

void linear(const float *x, const char *weights, const element *bias, const element *residual, element *out,
            int64_t rows, int64_t inputs, int64_t outputs, int64_t weight_bytes) {
    multiply(&(product){x, weights, rows, inputs, outputs, weight_bytes, bias, residual, out});
}
