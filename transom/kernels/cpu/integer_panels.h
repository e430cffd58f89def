// Products in integers, and the quantising of their weights: what int8.c and int16.c have in common.
//
// Rows of weights and of inputs are treated alike. Each GROUP of values has a scale, and is summed exactly.
// A step of a panel is four bytes for each output, and only a row's last group may be short. After the planes
// come the scales, as [panel][group], each a line of a bfloat16 panel. Operands lie as [group][row].
//
// The file that includes this one first defines:
//
// - `code`, a quantised input, and STEP, the inputs in a step;
// - SPAN, to which rows are padded, and GROWTH, by which quantising both rows multiplies their product;
// - `add_step`, `put_step` and INTEGER_TILE_ROWS.
#pragma once
#include "linear.h"

#define GROUP 192
#define STEP_BYTES (4 * PANEL)
#define ROUND (STEP * PLANES)
#define GROUP_BYTES (GROUP / ROUND * STEP_BYTES)  // of a panel, in one plane

typedef struct { code codes[GROUP]; float scale; int32_t start; } quantised;  // sums begin at `start`
typedef code codes __attribute__((vector_size(LANES * sizeof(code)), aligned(1), may_alias));

// One group, from input `first` on. Its scale must be exact in bfloat16.
static void quantise(const input_row *x, int64_t first, quantised *out);

INLINE int64_t group_size(int64_t inputs, int64_t first) {
    return MIN(CEIL_DIV(inputs - first, SPAN) * SPAN, GROUP);
}

// NaN reaches the outputs by way of the scale.
INLINE float scale_of_at_least(float least, float smallest) {
    if (!(least < INFINITY)) return NAN;
    return (float_bits){.bits = ((float_bits){MAX(least, smallest)}.bits + 0xffff) & 0xffff0000}.value;
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
INLINE uvec nearest_integers(vec x) { return (uvec)(x + 12582912.0f) - 0x4b400000; }

int64_t row_bytes(int64_t inputs) { return CEIL_DIV(inputs, GROUP) * sizeof(quantised); }

void prepare_row(input_row x, void *operands, int64_t row, int64_t rows) {
    for (int64_t first = 0; first < x.count; first += GROUP)
        quantise(&x, first, (quantised *)operands + first / GROUP * rows + row);
}

INLINE void add_tile(vec (*sums)[2], int rows, const quantised *x, const uvec *scale_line, walk w) {
    ivec low[TALLEST_TILE], high[TALLEST_TILE];
    UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = (ivec){0} + x[r].start;
    for (int64_t k = 0; w.rounds; w.rounds--, w.weights += STEP_BYTES, w.later += w.later_step) {
        int64_t plane = 0;
        NO_UNROLL for (int64_t end = k + ROUND; k != end; k += STEP, plane += w.plane_bytes) {
            prefetch_step(w.later + plane, STEP_BYTES);
            const ivec *steps = (const ivec *)(w.weights + plane);
            UNROLL for (int r = 0; r < rows; r++) {
                low[r] = add_step(low[r], x[r].codes + k, steps[0]);
                high[r] = add_step(high[r], x[r].codes + k, steps[1]);
            }
        }
    }
    uvec scales = *scale_line;
    UNROLL for (int r = 0; r < rows; r++) {
        sums[r][0] += __builtin_convertvector(low[r], vec) * x[r].scale * (vec)(scales << 16);
        sums[r][1] += __builtin_convertvector(high[r], vec) * x[r].scale * (vec)(scales & 0xffff0000);
    }
}

INLINE const uvec *scales_of(const matrix *m, int64_t panel, int64_t inputs) {
    return (const uvec *)(m->panels + PLANES * m->plane_bytes) + panel * CEIL_DIV(inputs, GROUP);
}

// Constant tile sizes let the compiler keep the accumulators in registers.
#define TILE_CASE(n) case n: add_tile(sums + row, n, x + row, scales, w); break;

void sum_panel(const matrix *m, int64_t panel, const operand_block *block, vec (*sums)[2]) {
    const int64_t rows = block->rows, inputs = block->inputs;
    const char *group = m->panels + panel * m->panel_bytes;
    const uvec *scales = scales_of(m, panel, inputs);
    const quantised *x = block->operands;
    memset(sums, 0, rows * sizeof *sums);
    for (int64_t first = 0; first < inputs; first += GROUP, group += GROUP_BYTES, scales++, x += rows) {
        __builtin_prefetch(scales + 2);
        for (int64_t row = 0, tile; row < rows; row += tile) {
            tile = tile_rows(rows - row, INTEGER_TILE_ROWS);
            walk w = plan_walk(m, group, group_size(inputs, first) / ROUND, STEP_BYTES, row, tile, rows);
            prefetch_wanted(block, first / GROUP, row, tile);
            switch (tile) {
                TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4)
#if INTEGER_TILE_ROWS > 4
                TILE_CASE(5) TILE_CASE(6)
#endif
#if INTEGER_TILE_ROWS == 8
                TILE_CASE(7) TILE_CASE(8) TILE_CASE(12)
#endif
            }
        }
    }
}

int64_t panel_bytes(int64_t inputs) { return CEIL_DIV(inputs, SPAN) * SPAN / ROUND * STEP_BYTES; }
int64_t scale_bytes(int64_t inputs) { return CEIL_DIV(inputs, GROUP) * sizeof(uvec); }

typedef struct {
    const void *weights;
    const int64_t *rows;  // of the source, for each output of each panel; row -1 is padding
    const matrix *target;
    int64_t value_bytes, inputs;
} packing;

static void pack_panel(const void *job, int64_t panel) {
    const packing *j = job;
    const matrix m = *j->target;
    uint8_t *group = (uint8_t *)m.panels + panel * m.panel_bytes;
    uint16_t *scales = (uint16_t *)scales_of(&m, panel, j->inputs);
    for (int64_t first = 0; first < j->inputs; first += GROUP, group += GROUP_BYTES, scales += PANEL)
        for (int output = 0, steps = group_size(j->inputs, first) / STEP; output < PANEL; output++) {
            quantised q = {0};
            int64_t source = j->rows[panel * PANEL + output];
            if (source >= 0) {
                input_row row = row_of(j->weights, j->value_bytes, j->inputs, source);
                quantise(&row, first, &q);
            }
            scales[2 * (output % LANES) + output / LANES] = (float_bits){q.scale / GROWTH}.bits >> 16;
            for (int step = 0; step < steps; step++) {
                uint8_t *line = group + step % PLANES * m.plane_bytes + step / PLANES * STEP_BYTES;
                put_step(line + 4 * output, q.codes + STEP * step);
            }
        }
}

void quantise_panels(const void *weights, const int64_t *rows, const matrix *target, int64_t value_bytes,
                     int64_t count, int64_t inputs) {
    run_tasks(pack_panel, &(packing){weights, rows, target, value_bytes, inputs}, count);
}
