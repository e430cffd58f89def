// Kernels that treat each token alone.
#include "simd.h"

typedef struct {
    const element *x, *weight;
    element *out;
    int64_t tokens, width;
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
            vec normed = load_some(x + i, left) * scale * load_some(j->weight + i, left);
            store_some(j->out + token * j->width + i, normed, left);
        }
    }
}

void rms_norm(const element *x, const element *weight, element *out, int64_t tokens, int64_t width, float eps) {
    run_tasks(norm_rows, &(rows){x, weight, out, tokens, width, eps}, CEIL_DIV(tokens, TASK_TOKENS));
}

static void gate_rows(const void *job, int64_t task) {
    const rows *j = job;
    FOR_TASK_TOKENS(j) {
        const element *x = j->x + token * 2 * j->width;
        for (int64_t i = 0, left = j->width; left > 0; i += LANES, left -= LANES) {
            vec gate = load_some(x + i, left), up = load_some(x + j->width + i, left);
            store_some(j->out + token * j->width + i, gate / (1.0f + vector_exp(-gate)) * up, left);
        }
    }
}

void silu_gate(const element *gate_and_up, element *out, int64_t tokens, int64_t width) {
    run_tasks(gate_rows, &(rows){gate_and_up, NULL, out, tokens, width, 0}, CEIL_DIV(tokens, TASK_TOKENS));
}
