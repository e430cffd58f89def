// Products in 8-bit integers, and the quantising of their weights. Built without fused multiply-adds, every
// processor gives the same bits.
//
// Rows of weights and of inputs are treated alike. Each SPAN of values is rotated by a Hadamard matrix, which
// leaves their product as it was but spreads an outlier over the span. A scale can then serve a whole GROUP.
//
// A step of a panel is four inputs, as [output][4], and only a row's last group may be short. After the
// planes come the scales, as [panel][group], each a line of a bfloat16 panel. Operands lie as [group][row].
#include "int8.h"
#include "linear.h"

#define SPAN 64
#define GROUP (3 * SPAN)
#define SIGNS 0x9E3779B97F4A7C15  // flipped first, or inputs of one sign would pile up in one place
#define QUAD_BYTES (4 * PANEL)
#define ROUND (4 * PLANES)
#define GROUP_BYTES (GROUP / ROUND * QUAD_BYTES)  // of a panel, in one plane
#define LEAST_SCALE 0x1p-100f

typedef struct { code codes[GROUP]; float scale; int32_t start; } quantised;
typedef code codes __attribute__((vector_size(LANES * sizeof(code)), aligned(1), may_alias));

#define FOUR(first, apart) first ^ apart, (first + 1) ^ apart, (first + 2) ^ apart, (first + 3) ^ apart
#if LANES == 16
#define PARTNERS(apart) FOUR(0, apart), FOUR(4, apart), FOUR(8, apart), FOUR(12, apart)
#elif LANES == 8
#define PARTNERS(apart) FOUR(0, apart), FOUR(4, apart)
#else
#define PARTNERS(apart) FOUR(0, apart)
#endif
#ifdef __clang__
#define SWAPPED(v, apart) __builtin_shufflevector(v, v, PARTNERS((apart) % LANES))
#else
#define SWAPPED(v, apart) __builtin_shuffle(v, (ivec){PARTNERS((apart) % LANES)})
#endif
#define LANE_NUMBERS ((uvec){PARTNERS(0)})
#define BUTTERFLY(v, apart) add_signed(SWAPPED(v, apart), v, negated(splat(1), LANE_NUMBERS / (apart)))

// Where the lowest bit of `which` is set.
INLINE vec negated(vec v, uvec which) { return (vec)((uvec)v ^ which << 31); }

// The result is also sqrt(SPAN) times as long.
INLINE void rotate_span(const vec *x, vec *out) {
    vec v[SPAN / LANES];
    UNROLL for (int i = 0; i < SPAN / LANES; i++) {
        v[i] = negated(x[i], (uint32_t)(SIGNS >> i * LANES) >> LANE_NUMBERS);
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

INLINE int64_t group_size(int64_t inputs, int64_t first) {
    return MIN(CEIL_DIV(inputs - first, SPAN) * SPAN, GROUP);
}

// It is exact in bfloat16. As integers, NaN is the largest, and so reaches the outputs by way of the scale.
INLINE float scale_for(ivec sizes) {
    sizes = larger_integers(sizes, SWAPPED(sizes, 1)), sizes = larger_integers(sizes, SWAPPED(sizes, 2));
    sizes = larger_integers(sizes, SWAPPED(sizes, 4)), sizes = larger_integers(sizes, SWAPPED(sizes, 8));
    float least = (float_bits){.bits = sizes[0]}.value * (1.0f / 127);
    if (!(least < INFINITY)) return NAN;
    return (float_bits){.bits = ((float_bits){MAX(least, LEAST_SCALE)}.bits + 0xffff) & 0xffff0000}.value;
}

static void quantise(const input_row *x, int64_t first, quantised *out) {
    const int vectors = group_size(x->count, first) / LANES;
    _Alignas(64) vec rotated[GROUP / LANES];
    const vec *values = rotated;
    if (x->value_bytes == 4 && first + vectors * LANES <= x->count)
        values = (const vec *)x->values + first / LANES;
    else
        NO_UNROLL for (int i = 0; i < vectors; i++) rotated[i] = load_inputs(*x, first + i * LANES);
    const char *later = (const char *)x->values + (first + 2 * GROUP) * x->value_bytes;
    ivec sizes = {0};
    NO_UNROLL for (int i = 0; i < vectors; i += SPAN / LANES, later += SPAN * x->value_bytes) {
        prefetch_step(later, SPAN * sizeof(float));
        rotate_span(values + i, rotated + i);
        UNROLL for (int k = 0; k < SPAN / LANES; k++)
            sizes = larger_integers(sizes, (ivec)rotated[i + k] & 0x7fffffff);
    }
    const float scale = scale_for(sizes), inverse = 1 / scale;
    uvec totals = {0};
    NO_UNROLL for (int i = 0; i < vectors; i++) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        uvec levels = (uvec)(rotated[i] * inverse + 12582912.0f) - 0x4b400000;
        ((codes *)out->codes)[i] = __builtin_convertvector(levels, codes);
        totals += levels;
    }
    uint32_t total = 0;
    for (int i = 0; i < LANES; i++) total += totals[i];
    out->scale = scale, out->start = -WEIGHT_OFFSET * (int16_t)total;
}

int64_t row_bytes(int64_t inputs) { return CEIL_DIV(inputs, GROUP) * sizeof(quantised); }

void prepare_row(input_row x, void *operands, int64_t row, int64_t rows) {
    for (int64_t first = 0; first < x.count; first += GROUP)
        quantise(&x, first, (quantised *)operands + first / GROUP * rows + row);
}

INLINE void add_tile(vec (*sums)[2], int rows, const quantised *x, const uvec *scale_line, walk w) {
    ivec low[TALLEST_TILE], high[TALLEST_TILE];
    UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = (ivec){0} + x[r].start;
    for (int64_t k = 0; w.rounds; w.rounds--, w.weights += QUAD_BYTES, w.later += w.later_step) {
        int64_t plane = 0;
        NO_UNROLL for (int64_t end = k + ROUND; k != end; k += 4, plane += w.plane_bytes) {
            prefetch_step(w.later + plane, QUAD_BYTES);
            const ivec *quads = (const ivec *)(w.weights + plane);
            UNROLL for (int r = 0; r < rows; r++) {
                low[r] = add_quad(low[r], x[r].codes + k, quads[0]);
                high[r] = add_quad(high[r], x[r].codes + k, quads[1]);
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
            walk w = plan_walk(m, group, group_size(inputs, first) / ROUND, QUAD_BYTES, row, tile, rows);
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

int64_t panel_bytes(int64_t inputs) { return CEIL_DIV(inputs, SPAN) * SPAN / ROUND * QUAD_BYTES; }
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
        for (int output = 0, quads = group_size(j->inputs, first) / 4; output < PANEL; output++) {
            quantised q = {0};
            int64_t source = j->rows[panel * PANEL + output];
            if (source >= 0) {
                input_row row = row_of(j->weights, j->value_bytes, j->inputs, source);
                quantise(&row, first, &q);
            }
            // Dividing by SPAN undoes the growth of both rotations.
            scales[2 * (output % LANES) + output / LANES] = (float_bits){q.scale / SPAN}.bits >> 16;
            for (int quad = 0; quad < quads; quad++) {
                uint8_t *step = group + quad % PLANES * m.plane_bytes + quad / PLANES * QUAD_BYTES;
                for (int i = 0; i < 4; i++)
                    step[4 * output + BYTE_OF_INPUT(i)] = q.codes[4 * quad + i] + WEIGHT_OFFSET;
            }
        }
}

void quantise_panels(const void *weights, const int64_t *rows, const matrix *target, int64_t value_bytes,
                     int64_t count, int64_t inputs) {
    run_tasks(pack_panel, &(packing){weights, rows, target, value_bytes, inputs}, count);
}
