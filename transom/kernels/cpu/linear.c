// The product that linear.h describes.
#include "linear.h"

#define MOST_TASK_PANELS 16

int64_t panel_width(void) { return PANEL; }
int64_t multiplies_pairs(void) { return PAIRS; }

// Inlined into every tile size, this would take most of the time to compile.
static __attribute__((noinline)) void finish_tile(const product *p, int64_t row, int64_t panel, int rows,
                                                  const vec (*sums)[2]) {
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < 2; half++) {
            int64_t column = panel * PANEL + half * LANES, count = p->outputs - column;
            int64_t at = (row + r) * p->outputs + column;
            vec sum = sums[r][half];
            if (p->bias) sum += load_some(p->bias + column, count);
            if (p->residual) sum += load_some(p->residual + at, count);
            if (p->sums) *(vec *)(p->sums + at) = sum;
            else store_some(p->out + at, sum, count);
        }
}

INLINE void multiply_tile(const product *p, int64_t row, int64_t panel, int rows, int weight_bytes) {
    const int64_t inputs = p->inputs;
    const operand *x = p->x + row * inputs;
    const char *w = p->weights.panels + panel * p->weights.panel_bytes;
    // A panel's first tile waits on memory, so later tiles fetch the next panel while they compute.
    const int64_t ahead = row % BLOCK_ROWS ? p->weights.panel_bytes : PREFETCH_BYTES;
    vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
#if PAIRS
    for (int64_t k = 0; k + 1 < inputs; k += 2, w += 2 * sizeof(uvec)) {
        __builtin_prefetch(w + ahead, 0, 2);
        __builtin_prefetch(w + ahead + 64, 0, 2);
        UNROLL for (int r = 0; r < rows; r++) {
            low[r] = add_pairs(low[r], *(const pair *)(x + r * inputs + k), ((const uvec *)w)[0]);
            high[r] = add_pairs(high[r], *(const pair *)(x + r * inputs + k), ((const uvec *)w)[1]);
        }
    }
    if (inputs % 2)
        UNROLL for (int r = 0; r < rows; r++) {
            low[r] = add_pairs(low[r], x[(r + 1) * inputs - 1], ((const uvec *)w)[0]);
            high[r] = add_pairs(high[r], x[(r + 1) * inputs - 1], ((const uvec *)w)[1]);
        }
#else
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
#endif
    vec sums[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
    finish_tile(p, row, panel, rows, sums);
}

// Constant tile sizes let the compiler keep the accumulators in registers.
#define TILE_CASE(n)                                                                                \
    case n:                                                                                         \
        if (ELEMENT_BYTES == 2 || p->weights.weight_bytes == 2) multiply_tile(p, row, panel, n, 2); \
        else multiply_tile(p, row, panel, n, 4);                                                    \
        break;

void multiply_panel(const product *p, int64_t first_row, int64_t panel) {
    int64_t end_row = MIN(first_row + BLOCK_ROWS, p->rows);
    if (p->weights.sum_coded) {
        _Alignas(64) vec sums[BLOCK_ROWS][2];
        p->weights.sum_coded(from_panel(p->weights, panel).panels, p->x + first_row * p->inputs,
                             end_row - first_row, p->inputs, sums);
        finish_tile(p, first_row, panel, end_row - first_row, sums);
        return;
    }
    for (int64_t row = first_row; row < end_row; row += TILE_ROWS)
        switch (MIN(end_row - row, TILE_ROWS)) {
            TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
#if TILE_ROWS == 8
            TILE_CASE(7) TILE_CASE(8)
#endif
        }
}

// Few rows wait on memory, and a thread's prefetches serve it only while its panels are contiguous.
static int64_t task_panels(const product *p) {
    int64_t share = CEIL_DIV(p->outputs, PANEL * thread_count());
    return p->rows > BLOCK_ROWS ? TASK_PANELS : CEIL_DIV(share, CEIL_DIV(share, MOST_TASK_PANELS));
}

static void multiply_block(const void *job, int64_t task) {
    const product *p = job;
    int64_t panels = CEIL_DIV(p->outputs, PANEL), each = task_panels(p), groups = CEIL_DIV(panels, each);
    int64_t first_panel = task % groups * each;
    for (int64_t panel = first_panel; panel < MIN(first_panel + each, panels); panel++)
        multiply_panel(p, task / groups * BLOCK_ROWS, panel);
}

void linear(const operand *x, const matrix *weights, const element *bias, const element *residual,
            element *out, int64_t rows, int64_t inputs, int64_t outputs) {
    product p = {x, *weights, rows, inputs, outputs, bias, residual, out};
    run_tasks(multiply_block, &p, CEIL_DIV(rows, BLOCK_ROWS) * CEIL_DIV(outputs, PANEL * task_panels(&p)));
}
