// Kernels that treat each token alone.
#include "simd.h"

typedef struct {
    const element *x;
    element *out;
    int64_t tokens, width;
    const float *weight;
    const element *residual;
    float eps;
} rows;

static void norm_rows(const void *job, int64_t task) {
    const rows *j = job;
    FOR_TASK_TOKENS(j) {
        const element *x = j->x + token * j->width;
        vec squares = {0};
        for (int64_t i = 0; i < j->width; i += LANES) {
            vec v = load_some(x + i, j->width - i);
            squares += v * v;
        }
        float scale = 1 / sqrtf(lane_sum(squares) / j->width + j->eps);
        for (int64_t i = 0, left = j->width; left > 0; i += LANES, left -= LANES) {
            vec normed = load_some(x + i, left) * scale * load_some_floats(j->weight + i, left);
            if (j->residual) normed += load_some(j->residual + token * j->width + i, left);
            store_some(j->out + token * j->width + i, normed, left);
        }
    }
}

void rms_norm(const element *x, const float *weight, const element *residual, element *out, int64_t tokens,
              int64_t width, float eps) {
    rows job = {x, out, tokens, width, weight, residual, eps};
    run_tasks(norm_rows, &job, CEIL_DIV(tokens, TASK_TOKENS));
}

INLINE void gate_rows(const rows *j, int64_t task, int use_gelu) {
    FOR_TASK_TOKENS(j) {
        const element *x = j->x + token * 2 * j->width;
        for (int64_t i = 0, left = j->width; left > 0; i += LANES, left -= LANES) {
            vec gate = load_some(x + i, left), up = load_some(x + j->width + i, left);
            store_some(j->out + token * j->width + i, (use_gelu ? gelu(gate) : silu(gate)) * up, left);
        }
    }
}

static void silu_rows(const void *job, int64_t task) { gate_rows(job, task, 0); }
static void gelu_rows(const void *job, int64_t task) { gate_rows(job, task, 1); }

void silu_gate(const element *gate_and_up, element *out, int64_t tokens, int64_t width) {
    run_tasks(silu_rows, &(rows){gate_and_up, out, tokens, width}, CEIL_DIV(tokens, TASK_TOKENS));
}

void gelu_gate(const element *gate_and_up, element *out, int64_t tokens, int64_t width) {
    run_tasks(gelu_rows, &(rows){gate_and_up, out, tokens, width}, CEIL_DIV(tokens, TASK_TOKENS));
}
