// A mixture of experts: one call routes a batch, and one runs all of a layer's held experts.
//
// Each choice of a held expert becomes a row. Rows are sorted by expert and cut into blocks, and a task is a
// few panels of one block, so that even one token's work spreads over the threads. A token's rows are summed
// in the order of its choices, which makes the result independent of the batch and of the threads.
#include <float.h>

#include "linear.h"

typedef struct {
    float *logits;  // [tokens][experts in whole panels]
    const float *choice_bias, *expert_scales;
    const uint8_t *live;
    int32_t *chosen;
    float *shares;
    int64_t tokens, experts, stride, choices, normalise, is_softmax;
    float scale;
} routing;

static void softmax(float *logits, int64_t count) {
    float top = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++) top = MAX(top, logits[i]);
    for (int64_t i = 0; i < count; i += LANES) *(vec *)(logits + i) = vector_exp(*(vec *)(logits + i) - top);
    for (int64_t i = 0; i < count; i++) total += logits[i];
    for (int64_t i = 0; i < count; i += LANES) *(vec *)(logits + i) /= total;
}

static void choose_for_token(const routing *j, int64_t token) {
    float *affinity = j->logits + token * j->stride, *shares = j->shares + token * j->choices;
    float merit[j->stride], total = 0;
    if (j->is_softmax) softmax(affinity, j->experts);
    for (int64_t i = 0; i < j->experts; i += LANES) {
        vec *some = (vec *)(affinity + i);
        if (!j->is_softmax) *some = 1.0f / (1.0f + vector_exp(-*some));
        vec bias = load_some_floats(j->choice_bias + i, j->experts - i);
        // NaN becomes a number, so that any token gets distinct experts.
        *(vec *)(merit + i) = larger(*some + bias, splat(-FLT_MAX));
    }
    for (int64_t choice = 0; choice < j->choices; choice++) {
        int64_t best = 0;
        float top = -INFINITY;
        for (int64_t i = 0; i < j->experts; i++)
            if (merit[i] > top) top = merit[i], best = i;
        merit[best] = -INFINITY;
        j->chosen[token * j->choices + choice] = best;
        total += affinity[best];
        shares[choice] = affinity[best] * (j->expert_scales ? j->expert_scales[best] : 1);
    }
    for (int64_t choice = 0; choice < j->choices; choice++)
        shares[choice] = shares[choice] / (j->normalise ? total + 1e-20f : 1) * j->scale;
}

static void choose_experts(const void *job, int64_t task) {
    const routing *j = job;
    FOR_TASK_TOKENS(j) {
        if (!j->live || j->live[token]) choose_for_token(j, token);
        else for (int64_t i = token * j->choices; i < (token + 1) * j->choices; i++)
            j->chosen[i] = -1, j->shares[i] = 0;
    }
}

// `logit_bias` is whole panels.
void route(const operand *x, const matrix *weights, const element *logit_bias, const float *choice_bias,
           const float *expert_scales, const uint8_t *live, float *logits, int32_t *chosen, float *shares,
           int64_t *tally, int64_t tokens, int64_t hidden, int64_t experts, int64_t choices,
           int64_t normalise, int64_t is_softmax, float scale) {
    int64_t stride = CEIL_DIV(experts, PANEL) * PANEL;
    multiply(&(product){x, *weights, tokens, hidden, stride, logit_bias, .sums = logits});
    routing job = {logits, choice_bias, expert_scales, live, chosen, shares, tokens, experts, stride,
                   choices, normalise, is_softmax, scale};
    run_tasks(choose_experts, &job, CEIL_DIV(tokens, TASK_TOKENS));
    for (int64_t i = 0; i < tokens * choices; i++)
        if (chosen[i] >= 0) tally[chosen[i]]++;
}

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
    int64_t tokens, choices, hidden, width, up_panels, down_panels, gate;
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
    if (j->gate != CAPPED) return (j->gate == GELU ? gelu(gate) : silu(gate)) * up;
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
        multiply_panel(&p, 0, 0);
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
        multiply_panel(&p, 0, panel);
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
             int64_t choices, int64_t first, int64_t held, int64_t hidden, int64_t width, int64_t gate,
             float limit, float slope) {
    block blocks[held + tokens * choices / BLOCK_ROWS + 1];
    float *rows = scratch + tokens * choices * width;
    mixture job = {x, residual, shares, out, *gate_and_up, *down, up_bias, down_bias, row_of_choice,
                   (operand *)rows, (operand *)scratch, rows, blocks, tokens, choices, hidden, width,
                   width / LANES, CEIL_DIV(hidden, PANEL), gate, limit, slope};
    int64_t block_count = sort_choices(&job, chosen, first, held, blocks);
    run_tasks(spread_inputs, &job, CEIL_DIV(tokens, TASK_TOKENS));
    run_tasks(activate_block, &job, block_count * CEIL_DIV(job.up_panels, TASK_PANELS));
    run_tasks(project_block, &job, block_count * CEIL_DIV(job.down_panels, TASK_PANELS));
    run_tasks(combine_outputs, &job, CEIL_DIV(tokens, TASK_TOKENS));
}
