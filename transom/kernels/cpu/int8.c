// Products in 8-bit integers, and the quantising of their weights. Built without fused multiply-adds, every
// processor gives the same bits.
//
// Rows of weights and of inputs are treated alike. Each SPAN of values is rotated by a Hadamard matrix, which
// leaves their product as it was but spreads an outlier over the span. A scale can then serve a whole GROUP.
//
// A panel is a run of groups, of which only the last may be short. A group is its outputs' scales, as a
// line of a bfloat16 panel, and then codes as [input / 4][output][4]. Operands lie as [group][row].
#include "int8.h"
#include "linear.h"

#define SPAN 64
#define GROUP (3 * SPAN)
#define SIGNS 0x9E3779B97F4A7C15  // flipped first, or inputs of one sign would pile up in one place
#define QUAD_BYTES (4 * PANEL)
#define GROUP_BYTES (sizeof(uvec) + GROUP * PANEL)
#define LEAST_SCALE 0x1p-100f

typedef struct { code codes[GROUP]; float scale; int32_t start; } quantised;
typedef code codes __attribute__((vector_size(LANES * sizeof(code)), aligned(1), may_alias));

#define FOUR_LANES(first, apart) (first) ^ apart, (first + 1) ^ apart, (first + 2) ^ apart, (first + 3) ^ apart
#if LANES == 16
#define PARTNERS(apart) FOUR_LANES(0, apart), FOUR_LANES(4, apart), FOUR_LANES(8, apart), FOUR_LANES(12, apart)
#elif LANES == 8
#define PARTNERS(apart) FOUR_LANES(0, apart), FOUR_LANES(4, apart)
#else
#define PARTNERS(apart) FOUR_LANES(0, apart)
#endif
#ifdef __clang__
#define SWAPPED(v, apart) __builtin_shufflevector(v, v, PARTNERS((apart) % LANES))
#else
#define SWAPPED(v, apart) __builtin_shuffle(v, (ivec){PARTNERS((apart) % LANES)})
#endif
#define LANE_NUMBERS ((uvec){PARTNERS(0)})
#define BUTTERFLY(v, apart) (SWAPPED(v, apart) + negated(v, LANE_NUMBERS / (apart)))

// Where the lowest bit of `which` is set.
INLINE vec negated(vec v, uvec which) { return (vec)((uvec)v ^ which << 31); }

// The result is also sqrt(SPAN) times as long.
INLINE void rotate_span(input_row x, int64_t first, vec *out) {
    vec v[SPAN / LANES];
    UNROLL for (int i = 0; i < SPAN / LANES; i++) {
        v[i] = negated(load_inputs(x, first + i * LANES), (uint32_t)(SIGNS >> i * LANES) >> LANE_NUMBERS);
        v[i] = BUTTERFLY(v[i], 1);
        v[i] = BUTTERFLY(v[i], 2);
        if (LANES > 4) v[i] = BUTTERFLY(v[i], 4);
        if (LANES > 8) v[i] = BUTTERFLY(v[i], 8);
    }
    UNROLL for (int apart = 1; apart < SPAN / LANES; apart *= 2)
        UNROLL for (int i = 0; i < SPAN / LANES; i++)
            if (!(i & apart)) {
                vec sum = v[i] + v[i + apart];
                v[i + apart] = v[i] - v[i + apart], v[i] = sum;
            }
    UNROLL for (int i = 0; i < SPAN / LANES; i++) out[i] = v[i];
}

INLINE int64_t group_size(int64_t inputs, int64_t first) { return MIN(CEIL_DIV(inputs - first, SPAN) * SPAN, GROUP); }

static void quantise(const input_row *source, int64_t first, quantised *out) {
    const input_row x = *source;
    const int size = group_size(x.count, first);
    union { vec vectors[GROUP / LANES]; int32_t bits[GROUP]; } rotated;
    NO_UNROLL for (int k = 0; k < size; k += SPAN) rotate_span(x, first + k, rotated.vectors + k / LANES);
    // As integers, NaN is the largest, and so reaches the outputs by way of the scale.
    int32_t most = 0, total = 0;
    for (int k = 0; k < size; k++) most = MAX(most, rotated.bits[k] & 0x7fffffff);
    float scale = (float_bits){.bits = most}.value / 127;
    if (scale < LEAST_SCALE) scale = LEAST_SCALE;
    if (scale < INFINITY)  // rounded up to bfloat16
        scale = (float_bits){.bits = ((float_bits){scale}.bits + 0xffff) & 0xffff0000}.value;
    else scale = NAN;
    uvec totals = {0};
    NO_UNROLL for (int k = 0; k < size; k += LANES) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        uvec levels = (uvec)(rotated.vectors[k / LANES] * (1 / scale) + 12582912.0f) - 0x4b400000;
        *(codes *)(out->codes + k) = __builtin_convertvector(levels, codes);
        totals += levels;
    }
    for (int i = 0; i < LANES; i++) total += (int16_t)totals[i];
    out->scale = scale, out->start = -WEIGHT_OFFSET * total;
}

int64_t row_bytes(int64_t inputs) { return CEIL_DIV(inputs, GROUP) * sizeof(quantised); }

void prepare_row(input_row x, void *operands, int64_t row, int64_t rows) {
    for (int64_t first = 0; first < x.count; first += GROUP)
        quantise(&x, first, (quantised *)operands + first / GROUP * rows + row);
}

INLINE void add_tile(vec (*sums)[2], int rows, const quantised *x, const char *group, int64_t quads,
                     fetching ahead) {
    const ivec *w = (const ivec *)group + 1;
    ivec low[TALLEST_TILE], high[TALLEST_TILE];
    UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = (ivec){0} + x[r].start;
    NO_UNROLL for (int64_t k = 0; k < 4 * quads; k += 4, w += 2) {
        fetch(&ahead, QUAD_BYTES);
        UNROLL for (int r = 0; r < rows; r++)
            low[r] = add_quad(low[r], x[r].codes + k, w[0]), high[r] = add_quad(high[r], x[r].codes + k, w[1]);
    }
    uvec scales = *(const uvec *)group;
    UNROLL for (int r = 0; r < rows; r++) {
        sums[r][0] += __builtin_convertvector(low[r], vec) * x[r].scale * (vec)(scales << 16);
        sums[r][1] += __builtin_convertvector(high[r], vec) * x[r].scale * (vec)(scales & 0xffff0000);
    }
}

// Constant tile sizes let the compiler keep the accumulators in registers.
#define TILE_CASE(n) case n: add_tile(sums + row, n, x + row, panel, quads, ahead); break;

void sum_panel(const char *panel, const void *operands, int64_t rows, int64_t inputs, vec (*sums)[2]) {
    const quantised *x = operands;
    memset(sums, 0, rows * sizeof *sums);
    for (int64_t first = 0; first < inputs; first += GROUP, panel += GROUP_BYTES, x += rows) {
        int64_t quads = group_size(inputs, first) / 4;
        for (int64_t row = 0, tile; row < rows; row += tile) {
            tile = tile_rows(rows - row, INTEGER_TILE_ROWS);
            fetching ahead = share_of_fetching(panel + sizeof(uvec), quads, QUAD_BYTES, row, tile, rows);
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

int64_t panel_bytes(int64_t inputs) {
    return CEIL_DIV(inputs, GROUP) * sizeof(uvec) + CEIL_DIV(inputs, SPAN) * SPAN * PANEL;
}

typedef struct {
    const void *weights;
    const int64_t *rows;  // of the source, for each output of each panel; row -1 is padding
    uint8_t *panels;
    int64_t value_bytes, inputs;
} packing;

static void pack_panel(const void *job, int64_t panel) {
    const packing *j = job;
    uint8_t *group = memset(j->panels + panel * panel_bytes(j->inputs), 0, panel_bytes(j->inputs));
    for (int64_t first = 0; first < j->inputs; first += GROUP, group += GROUP_BYTES)
        for (int output = 0; output < PANEL; output++) {
            if (j->rows[panel * PANEL + output] < 0) continue;
            input_row row = row_of(j->weights, j->value_bytes, j->inputs, j->rows[panel * PANEL + output]);
            quantised q;
            quantise(&row, first, &q);
            uint16_t scale = (float_bits){q.scale / SPAN}.bits >> 16;  // which undoes both rotations' growth
            memcpy(group + 4 * (output % LANES) + 2 * (output / LANES), &scale, sizeof scale);
            uint8_t *quad = group + sizeof(uvec) + 4 * output;
            for (int k = 0, size = group_size(j->inputs, first); k < size; k += 4, quad += QUAD_BYTES)
                for (int i = 0; i < 4; i++) quad[BYTE_OF_INPUT(i)] = q.codes[k + i] + WEIGHT_OFFSET;
        }
}

void quantise_panels(const void *weights, const int64_t *rows, uint8_t *panels, int64_t value_bytes,
                     int64_t count, int64_t inputs) {
    run_tasks(pack_panel, &(packing){weights, rows, panels, value_bytes, inputs}, count);
}
