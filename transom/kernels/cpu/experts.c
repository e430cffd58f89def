// Runs all of a layer's held experts in one call. GATE is a build flag.
//
// Each choice of a held expert becomes a row. Rows are sorted by expert and cut into blocks, and a task is a
// few panels of one block, so that even one token's work spreads over the threads. A token's rows are summed
// in the order of its choices, which makes the result independent of the batch and of the threads.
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
    operand *inputs, *activations;  // [rows][hidden] and [rows][width]
    float *outputs;               // [rows][hidden in whole panels], over the spent inputs
    const block *blocks;
    int64_t tokens, choices, hidden, width, up_panels, down_panels;
    float limit, slope;
} mixture;

// Fills `row_of_choice` and `blocks`, and returns how many blocks there are.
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
    for (int64_t i = 0; i < j->tokens * j->choices; i++)
        j->row_of_choice[i] =
            chosen[i] >= first && chosen[i] < first + held ? next_row[chosen[i] - first]++ : -1;
    return count;
}

static void spread_inputs(const void *job, int64_t task) {
    const mixture *j = job;
    FOR_TASK_TOKENS(j)
        for (int64_t choice = 0; choice < j->choices; choice++) {
            int64_t row = j->row_of_choice[token * j->choices + choice];
            if (row < 0) continue;
            for (int64_t i = 0; i < j->hidden; i++)
                j->inputs[row * j->hidden + i] = as_operand(j->x[token * j->hidden + i]);
        }
}

INLINE vec gated(const mixture *j, vec gate, vec up) {
    if (GATE != CAPPED) return (GATE == GELU ? gelu(gate) : silu(gate)) * up;
    vec limit = splat(j->limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, larger(-limit, up));
    return (up + 1.0f) * gate / (1.0f + vector_exp(-j->slope * gate));
}

static void activate_block(const void *job, int64_t task) {
    const mixture *j = job;
    int64_t groups = CEIL_DIV(j->up_panels, TASK_PANELS), first_panel = task % groups * TASK_PANELS;
    block b = j->blocks[task / groups];
    vec sums[BLOCK_ROWS][2];
    product p = {j->inputs + b.first_row * j->hidden, {0}, b.rows, j->hidden, PANEL, .sums = (float *)sums};
    for (int64_t panel = first_panel; panel < MIN(first_panel + TASK_PANELS, j->up_panels); panel++) {
        p.weights = from_panel(j->gate_and_up, b.expert * j->up_panels + panel);
        if (j->up_bias) p.bias = j->up_bias + (b.expert * j->up_panels + panel) * PANEL;
        p.weights.multiply_panel(&p, 0, 0);
        operand *activations = j->activations + b.first_row * j->width + panel * LANES;
        for (int64_t row = 0; row < b.rows; row++)
            store_operands(activations + row * j->width, gated(j, sums[row][0], sums[row][1]));
    }
}

static void project_block(const void *job, int64_t task) {
    const mixture *j = job;
    int64_t groups = CEIL_DIV(j->down_panels, TASK_PANELS), first_panel = task % groups * TASK_PANELS;
    int64_t stride = j->down_panels * PANEL;
    block b = j->blocks[task / groups];
    matrix weights = from_panel(j->down, b.expert * j->down_panels);
    product p = {j->activations + b.first_row * j->width, weights, b.rows, j->width, stride,
                 j->down_bias ? j->down_bias + b.expert * stride : NULL,
                 .sums = j->outputs + b.first_row * stride};
    for (int64_t panel = first_panel; panel < MIN(first_panel + TASK_PANELS, j->down_panels); panel++)
        weights.multiply_panel(&p, 0, panel);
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

// `width` is whole vectors. For each choice, `scratch` holds `width` floats, and `hidden` in whole panels.
void experts(const element *x, const int32_t *chosen, const float *shares, const element *residual,
             element *out, const matrix *gate_and_up, const matrix *down, const element *up_bias,
             const element *down_bias, int32_t *row_of_choice, float *scratch, int64_t tokens,
             int64_t choices, int64_t first, int64_t held, int64_t hidden, int64_t width,
             float limit, float slope) {
    block blocks[held + tokens * choices / BLOCK_ROWS + 1];
    float *rows = scratch + tokens * choices * width;
    mixture job = {x, residual, shares, out, *gate_and_up, *down, up_bias, down_bias, row_of_choice,
                   (operand *)rows, (operand *)scratch, rows, blocks, tokens, choices, hidden, width,
                   width / LANES, CEIL_DIV(hidden, PANEL), limit, slope};
    int64_t block_count = sort_choices(&job, chosen, first, held, blocks);
    run_tasks(spread_inputs, &job, CEIL_DIV(tokens, TASK_TOKENS));
    run_tasks(activate_block, &job, block_count * CEIL_DIV(job.up_panels, TASK_PANELS));
    run_tasks(project_block, &job, block_count * CEIL_DIV(job.down_panels, TASK_PANELS));
    run_tasks(combine_outputs, &job, CEIL_DIV(tokens, TASK_TOKENS));
}
