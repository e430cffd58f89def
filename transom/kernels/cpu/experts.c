// Runs all of a layer's held experts in one call. GATE is a build flag.
//
// Each choice of a held expert becomes a row. Rows are sorted by expert and cut into blocks, whose panels
// are shared out, so that even one token's work spreads over the threads. A token's rows are summed in the
// order of its choices, which makes the result independent of the batch and of the threads.
#include "linear.h"

typedef struct { int64_t expert, first_row, rows; } block;
enum { SILU, GELU, CAPPED };

typedef struct {
    const element *x, *residual;
    const float *shares;
    element *out;
    matrix gate_and_up;  // each panel is LANES gate outputs, then the up outputs that they gate
    matrix down;
    const element *up_bias, *down_bias;  // in the order of their panels' outputs
    int32_t *row_of_choice;      // -1 for an expert that is not held
    int32_t *token_of_row;
    float *activations, *outputs;  // [rows][width] and [rows][hidden in whole panels]
    const block *blocks;
    int64_t tokens, choices, hidden, width, up_panels, down_panels;
    float limit, slope;
} mixture;

// Fills `row_of_choice`, `token_of_row` and `blocks`, and returns how many blocks there are.
static int64_t sort_choices(const mixture *j, const int32_t *chosen, int64_t first, int64_t held,
                            block *blocks) {
    int64_t next_row[held + 1], count = 0, row = 0;
    memset(next_row, 0, sizeof next_row);
    for (int64_t i = 0; i < j->tokens * j->choices; i++)
        if (chosen[i] >= first && chosen[i] < first + held) next_row[chosen[i] - first]++;
    for (int64_t expert = 0; expert < held; expert++) {
        int64_t rows = next_row[expert];
        for (int64_t done = 0; done < rows; done += BLOCK_ROWS)
            blocks[count++] = (block){expert, row + done, MIN(rows - done, BLOCK_ROWS)};
        next_row[expert] = row, row += rows;
    }
    for (int64_t i = 0; i < j->tokens * j->choices; i++) {
        row = chosen[i] >= first && chosen[i] < first + held ? next_row[chosen[i] - first]++ : -1;
        j->row_of_choice[i] = row;
        if (row >= 0) j->token_of_row[row] = i / j->choices;
    }
    return count;
}

static void prepare_inputs(const void *job, int64_t number, void *operands) {
    const mixture *j = job;
    block b = j->blocks[number];
    for (int64_t row = 0; row < b.rows; row++) {
        input_row x = row_of(j->x, sizeof(element), j->hidden, j->token_of_row[b.first_row + row]);
        j->gate_and_up.prepare_row(x, operands, row, b.rows);
    }
}

static void prepare_activations(const void *job, int64_t number, void *operands) {
    const mixture *j = job;
    block b = j->blocks[number];
    for (int64_t row = 0; row < b.rows; row++)
        j->down.prepare_row(row_of(j->activations, sizeof(float), j->width, b.first_row + row), operands, row,
                            b.rows);
}

INLINE void add_bias(vec (*sums)[2], int64_t rows, const element *biases, int64_t panel) {
    for (int64_t row = 0; biases && row < rows; row++)
        for (int half = 0; half < 2; half++) sums[row][half] += load(biases + panel * PANEL + half * LANES);
}

INLINE vec gated(const mixture *j, vec gate, vec up) {
    if (GATE != CAPPED) return (GATE == GELU ? gelu(gate) : silu(gate)) * up;
    vec limit = splat(j->limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, larger(-limit, up));
    return (up + 1.0f) * gate / (1.0f + vector_exp(-j->slope * gate));
}

static void activate_block(const void *job, int64_t number, int64_t panel, const void *operands) {
    const mixture *j = job;
    block b = j->blocks[number];
    _Alignas(64) vec sums[BLOCK_ROWS][2];
    operand_block x = {operands, b.rows, j->hidden};
    j->gate_and_up.sum_panel(&j->gate_and_up, b.expert * j->up_panels + panel, &x, sums);
    add_bias(sums, b.rows, j->up_bias, b.expert * j->up_panels + panel);
    float *activations = j->activations + b.first_row * j->width + panel * LANES;
    for (int64_t row = 0; row < b.rows; row++)
        *(vec *)(activations + row * j->width) = gated(j, sums[row][0], sums[row][1]);
}

static void project_block(const void *job, int64_t number, int64_t panel, const void *operands) {
    const mixture *j = job;
    block b = j->blocks[number];
    _Alignas(64) vec sums[BLOCK_ROWS][2];
    operand_block x = {operands, b.rows, j->width};
    j->down.sum_panel(&j->down, b.expert * j->down_panels + panel, &x, sums);
    add_bias(sums, b.rows, j->down_bias, b.expert * j->down_panels + panel);
    for (int64_t row = 0; row < b.rows; row++)
        memcpy(j->outputs + ((b.first_row + row) * j->down_panels + panel) * PANEL, sums[row], sizeof *sums);
}

static void combine_outputs(const void *job, int64_t task) {
    const mixture *j = job;
    FOR_TASK_TOKENS(j)
        for (int64_t i = 0, left = j->hidden; left > 0; i += LANES, left -= LANES) {
            vec sum = {0};
            for (int64_t choice = token * j->choices; choice < (token + 1) * j->choices; choice++) {
                int64_t row = j->row_of_choice[choice];
                if (row < 0) continue;
                sum += j->shares[choice] * *(vec *)(j->outputs + row * j->down_panels * PANEL + i);
            }
            if (j->residual) sum += load_some(j->residual + token * j->hidden + i, left);
            store_some(j->out + token * j->hidden + i, sum, left);
        }
}

// `width` is whole vectors. For each choice, `indices` holds two numbers, and `scratch` holds `width` floats
// and `hidden` in whole panels.
void experts(const element *x, const int32_t *chosen, const float *shares, const element *residual,
             element *out, const matrix *gate_and_up, const matrix *down, const element *up_bias,
             const element *down_bias, int32_t *indices, float *scratch, int64_t tokens, int64_t choices,
             int64_t first, int64_t held, int64_t hidden, int64_t width, float limit, float slope) {
    block blocks[held + tokens * choices / BLOCK_ROWS + 1];
    mixture job = {x, residual, shares, out, *gate_and_up, *down, up_bias, down_bias,
                   indices, indices + tokens * choices, scratch, scratch + tokens * choices * width, blocks,
                   tokens, choices, hidden, width, width / LANES, CEIL_DIV(hidden, PANEL), limit, slope};
    int64_t count = sort_choices(&job, chosen, first, held, blocks), rows = MIN(tokens * choices, BLOCK_ROWS);
    grid upward = {count, job.up_panels, rows * gate_and_up->row_bytes, prepare_inputs, activate_block};
    grid downward = {count, job.down_panels, rows * down->row_bytes, prepare_activations, project_block};
    run_grid(&upward, &job);
    run_grid(&downward, &job);
    run_tasks(combine_outputs, &job, CEIL_DIV(tokens, TASK_TOKENS));
}
