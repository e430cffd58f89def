// Products with weights that stay in the codes of codes.h, and the packing of their panels.
//
// Each group's levels are summed in input order, and then scaled. A few rows read the codes straight into
// registers, and more rows share a chunk that is unpacked once. The arithmetic is the same either way.
#include "codes.h"

#define PREFETCH_BYTES 4096
#define CHUNK 256  // inputs whose levels stay in L1
#define CHUNK_BYTES (CHUNK / GROUP * GROUP_BYTES)
#define STEP (1 + PAIRS)  // inputs that one instruction multiplies

typedef vec levels[2];  // of a step, for both halves of a panel's outputs

INLINE void prefetch(const char *first, int count) {
    for (int i = 0; i < count; i += 64) __builtin_prefetch(first + i, 0, 2);
}

INLINE void unpack_quad(const char *quad, levels *steps) {
    uvec lines[4];
    read_quad(quad, lines);
    UNROLL for (int i = 0; i < 4; i++) {
        if (PAIRS) steps[i / 2][i % 2] = (vec)lines[i];
        else steps[i][0] = (vec)(lines[i] << 16), steps[i][1] = (vec)(lines[i] & 0xffff0000);
    }
}

INLINE void add_step(vec (*sums)[2], int rows, const operand *x, int64_t stride, const levels step) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < 2; half++) {
#if PAIRS
            sums[r][half] = add_pairs(sums[r][half], *(const pair *)(x + r * stride), (uvec)step[half]);
#else
            sums[r][half] += x[r * stride] * step[half];
#endif
        }
}

INLINE void add_scaled(vec (*totals)[2], int rows, const char *group, vec (*sums)[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        vec scales = read_scales(group + half * LANES * SCALE_BYTES);
        UNROLL for (int r = 0; r < rows; r++) totals[r][half] += scales * sums[r][half];
    }
}

// Adds some successive groups, each of `count` inputs, from their codes.
INLINE void add_codes(vec (*totals)[2], int rows, const operand *x, int64_t stride, const char *first,
                      int groups, int64_t count) {
    vec sums[TILE_ROWS][2];
    UNROLL for (int i = 0; i < groups * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    UNROLL for (int g = 0; g < groups; g++)
        prefetch(first + g * GROUP_BYTES + PREFETCH_BYTES, PANEL * SCALE_BYTES);
    NO_UNROLL for (int64_t k = 0; k < count; k += 4)
        UNROLL for (int g = 0; g < groups; g++) {
            const char *quad = first + g * GROUP_BYTES + PANEL * SCALE_BYTES + CODE_BYTES(k);
            prefetch(quad + PREFETCH_BYTES, CODE_BYTES(4));
            levels steps[4 / STEP];
            unpack_quad(quad, steps);
            UNROLL for (int i = 0; i < 4; i += STEP)
                add_step(sums + g * rows, rows, x + g * GROUP + k + i, stride, steps[i / STEP]);
        }
    UNROLL for (int g = 0; g < groups; g++)
        add_scaled(totals, rows, first + g * GROUP_BYTES, sums + g * rows);
}

INLINE void sum_directly(const char *group, const operand *x, int rows, int64_t inputs, vec (*totals)[2]) {
    int64_t k = 0;
    // Nibbles are read so fast that one row would wait on its own additions, so it takes two groups at once.
    for (; CODE_BITS == 4 && rows == 1 && k + 2 * GROUP <= inputs; k += 2 * GROUP, group += 2 * GROUP_BYTES)
        add_codes(totals, rows, x + k, inputs, group, 2, GROUP);
    for (; k < inputs; k += GROUP, group += GROUP_BYTES)
        add_codes(totals, rows, x + k, inputs, group, 1, MIN(inputs - k, GROUP));
}

// Adds the `count` inputs of a chunk that starts at `group`, from their levels.
INLINE void add_levels(vec (*totals)[2], int rows, const operand *x, int64_t stride, const char *group,
                       const levels *unpacked, int64_t count) {
    for (; count > 0; count -= GROUP, group += GROUP_BYTES) {
        const char *ahead = group + PANEL * SCALE_BYTES + CHUNK_BYTES;
        vec sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
        for (const operand *end = x + MIN(count, GROUP); x < end; x += STEP, ahead += CODE_BYTES(STEP)) {
            prefetch(ahead, CODE_BYTES(STEP));
            add_step(sums, rows, x, stride, *unpacked++);
        }
        add_scaled(totals, rows, group, sums);
    }
}

// Constant numbers of rows let the compiler keep the sums in registers.
#define DIRECT_CASE(n) case n: sum_directly(panel, x, n, inputs, totals); return;
#define TILE_CASE(n) \
    case n: add_levels(totals + row, n, x + row * inputs + first, inputs, panel, unpacked, count); break;

int64_t row_bytes(int64_t inputs) { return (inputs + LANES) * sizeof(operand); }

// Rows follow one another, and each overwrites what the one before stored past its end.
void prepare_row(input_row x, void *operands, int64_t row, int64_t rows) {
    for (int64_t k = 0; k < x.count; k += LANES)
        store_operands((operand *)operands + row * x.count + k, load_inputs(x, k));
}

void sum_panel(const matrix *m, int64_t number, const operand_block *block, vec (*totals)[2]) {
    const char *panel = m->panels + number * m->panel_bytes;
    const operand *x = block->operands;
    const int64_t rows = block->rows, inputs = block->inputs;
    memset(totals, 0, rows * sizeof *totals);
    switch (rows) { DIRECT_CASE(1) DIRECT_CASE(2) DIRECT_CASE(3) DIRECT_CASE(4) }
    _Alignas(64) levels unpacked[CHUNK / STEP];
    for (int64_t first = 0; first < inputs; first += CHUNK, panel += CHUNK_BYTES) {
        int64_t count = MIN(inputs - first, CHUNK);
        for (int64_t k = 0; k < count; k += 4)
            unpack_quad(panel + (k / GROUP + 1) * PANEL * SCALE_BYTES + CODE_BYTES(k), unpacked + k / STEP);
        for (int64_t row = 0; row < rows; row += TILE_ROWS)
            switch (MIN(rows - row, TILE_ROWS)) {
                TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
#if TILE_ROWS == 8
                TILE_CASE(7) TILE_CASE(8)
#endif
            }
    }
}

int64_t panel_bytes(int64_t inputs) {
    return CEIL_DIV(inputs, GROUP) * PANEL * SCALE_BYTES + CODE_BYTES(inputs);
}

typedef struct {
    const uint8_t *codes, *scales;
    const int64_t *rows, *scale_rows;  // of the source, for each output of each panel; row -1 is padding
    uint8_t *panels;
    int64_t inputs, panel_bytes;
} packing;

// Moves the codes of one output at one place in each of a group's quads.
INLINE void pack_codes(uint8_t *group, const uint8_t *source, int64_t quads, int half, int byte) {
    place from = place_of(half, byte);
    uint8_t *target = group + PANEL * SCALE_BYTES + byte;
    for (int64_t quad = 0; quad < quads; quad++, target += CODE_BYTES(4)) {
#if CODING == FP8
        uint8_t code = target[half * sizeof(bytes)] = source[4 * quad + from.input];
        // `read_quad` has no time for NaN, which spoils its output just as well from the scale.
        if ((code & 0x7f) == 0x7f) ((float *)group)[from.output] = NAN;
#else
        *target |= (source[2 * quad + from.input / 2] >> from.input % 2 * 4 & 15) << 4 * half;
#endif
    }
}

static void pack_panel(const void *job, int64_t panel) {
    const packing *j = job;
    const int64_t *rows = j->rows + panel * PANEL, *scale_rows = j->scale_rows + panel * PANEL;
    int64_t groups = CEIL_DIV(j->inputs, GROUP);
    uint8_t *group = memset(j->panels + panel * j->panel_bytes, 0, j->panel_bytes);
    for (int64_t g = 0; g < groups; g++, group += GROUP_BYTES) {
        for (int output = 0; output < PANEL; output++)
            memcpy(group + output * SCALE_BYTES, j->scales + (scale_rows[output] * groups + g) * SCALE_BYTES,
                   SCALE_BYTES);
        for (int half = 0; half < 2; half++)
            for (int byte = 0; byte < 4 * LANES; byte++) {
                int64_t row = rows[place_of(half, byte).output];
                if (row < 0) continue;
                const uint8_t *source = j->codes + (row * j->inputs + g * GROUP) * CODE_BITS / 8;
                pack_codes(group, source, MIN(j->inputs - g * GROUP, GROUP) / 4, half, byte);
            }
    }
}

// `inputs` is whole quads. Where `panel_bytes` has room for more of them, their codes are zero.
void pack(const uint8_t *codes, const uint8_t *scales, const int64_t *rows, const int64_t *scale_rows,
          uint8_t *panels, int64_t count, int64_t inputs, int64_t panel_bytes) {
    run_tasks(pack_panel, &(packing){codes, scales, rows, scale_rows, panels, inputs, panel_bytes}, count);
}
