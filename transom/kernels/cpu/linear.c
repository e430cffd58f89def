// A dense layer, with weights in any form of panel.
#include "linear.h"

enum { NO_GATE, SILU, GELU };

typedef struct {
    const void *x;
    const matrix *weights;
    const element *bias, *residual;  // the bias is in the order of the panels' outputs
    element *out;
    int64_t value_bytes, rows, inputs, outputs, gate, block_rows;
} product;

int64_t panel_width(void) { return PANEL; }
int64_t plane_count(void) { return PLANES; }
int64_t multiplies_pairs(void) { return PAIRS; }
int64_t multiplies_int16(void) { return INT16_PAIRS; }

static void prepare_block(const void *job, int64_t block, void *operands) {
    const product *p = job;
    int64_t first = block * p->block_rows, rows = MIN(p->rows - first, p->block_rows);
    for (int64_t row = 0; row < rows; row++)
        p->weights->prepare_row(row_of(p->x, p->value_bytes, p->inputs, first + row), operands, row, rows);
}

INLINE void finish(const product *p, vec sum, int64_t row, int64_t column) {
    int64_t at = row * p->outputs + column, count = p->outputs - column;
    if (p->residual) sum += load_some(p->residual + at, count);
    store_some(p->out + at, sum, count);
}

static void multiply_block(const void *job, int64_t block, int64_t panel, const void *operands) {
    const product p = *(const product *)job;
    int64_t first = block * p.block_rows, rows = MIN(p.rows - first, p.block_rows);
    _Alignas(64) vec sums[BLOCK_ROWS][2];
    operand_block x = {operands, rows, p.inputs, .wanted_row_bytes = p.outputs * sizeof(element)};
    int64_t width = p.gate ? LANES : PANEL, corner = first * p.outputs + panel * width, lines = 0;
    for (int64_t at = corner; at < corner + width; at += 64 / sizeof(element)) {
        if (p.residual) x.wanted[lines++] = p.residual + at;
        x.wanted[lines++] = p.out + at;
    }
    p.weights->sum_panel(p.weights, panel, &x, sums);
    for (int64_t row = 0; row < rows; row++) {
        vec low = sums[row][0], high = sums[row][1];
        if (p.bias) low += load(p.bias + panel * PANEL), high += load(p.bias + panel * PANEL + LANES);
        if (p.gate) {
            finish(&p, (p.gate == GELU ? gelu(low) : silu(low)) * high, first + row, panel * LANES);
        } else {
            finish(&p, low, first + row, panel * PANEL);
            finish(&p, high, first + row, panel * PANEL + LANES);
        }
    }
}

// With a gate, each panel is LANES gate outputs and then those that they gate, and `outputs` counts pairs.
void linear(const void *x, const matrix *weights, const element *bias, const element *residual, element *out,
            int64_t value_bytes, int64_t rows, int64_t inputs, int64_t outputs, int64_t gate) {
    if (!rows) return;
    int64_t block_rows = 4 * CEIL_DIV(rows, 4 * CEIL_DIV(rows, BLOCK_ROWS));  // about equal, for equal shares
    product p = {x, weights, bias, residual, out, value_bytes, rows, inputs, outputs, gate, block_rows};
    run_grid(&(grid){CEIL_DIV(rows, block_rows), CEIL_DIV(outputs, gate ? LANES : PANEL),
                     block_rows * weights->row_bytes, prepare_block, multiply_block}, &p);
}
