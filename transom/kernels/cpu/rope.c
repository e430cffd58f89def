// Norms of heads, RoPE and the KV write. HEAD_NORMS, KEY_DIM and VALUE_DIM are build flags.
#include "stored.h"

typedef struct {
    const element *qkv;
    const float *rotation, *query_gains, *key_gains;
    const int64_t *slots;
    element *queries;
    stored *keys, *values;
    int64_t tokens, query_heads, kv_heads, half, page_size, page_stride, head_stride, norms_values;
    float eps;
} rope;

#if HEAD_NORMS
static const element *normed(const element *x, const float *gains, float eps, int64_t size, element *out) {
    vec squares = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        vec v = load_some(x + i, size - i);
        squares += v * v;
    }
    float scale = 1 / sqrtf(lane_sum(squares) / size + eps);
    for (int64_t i = 0; i < size; i++) out[i] = narrow(widen(x[i]) * scale * (gains ? gains[i] : 1));
    return out;
}
#else
#define normed(x, gains, eps, size, out) (x)
#endif

INLINE void rotate(const element *restrict x, element *restrict out, const float *rotation, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = widen(x[i]), high = widen(x[i + half]), cos = rotation[i], sin = rotation[i + half];
        out[i] = narrow(low * cos - high * sin);
        out[i + half] = narrow(high * cos + low * sin);
    }
    memcpy(out + 2 * half, x + 2 * half, (KEY_DIM - 2 * half) * sizeof(element));
}

static void rope_rows(const void *job, int64_t task) {
    const rope *j = job;
    element spare[MAX(KEY_DIM, VALUE_DIM)];
    FOR_TASK_TOKENS(j) {
        const element *q = j->qkv + token * (j->query_heads * KEY_DIM + j->kv_heads * (KEY_DIM + VALUE_DIM));
        const element *k = q + j->query_heads * KEY_DIM, *v = k + j->kv_heads * KEY_DIM;
        const float *rotation = j->rotation + token * 2 * j->half;
        for (int64_t head = 0; head < j->query_heads; head++)
            rotate(normed(q + head * KEY_DIM, j->query_gains, j->eps, KEY_DIM, spare),
                   j->queries + (token * j->query_heads + head) * KEY_DIM, rotation, j->half);
        if (j->slots[token] < 0) continue;
        int64_t page = j->slots[token] / j->page_size, offset = j->slots[token] % j->page_size;
        for (int64_t head = 0; head < j->kv_heads; head++) {
            int64_t base = page * j->page_stride + head * j->head_stride;
            element key[KEY_DIM];
            rotate(normed(k + head * KEY_DIM, j->key_gains, j->eps, KEY_DIM, spare), key, rotation, j->half);
            write_kv(j->keys + base + offset * KEY_DIM, key, KEY_DIM);
            const element *value = v + head * VALUE_DIM;
            if (j->norms_values) value = normed(value, NULL, j->eps, VALUE_DIM, spare);
            write_kv(j->values + base + offset * VALUE_DIM, value, VALUE_DIM);
        }
    }
}

void rope_and_write(const element *qkv, const float *rotation, const float *query_gains,
                    const float *key_gains, const int64_t *slots, element *queries, stored *keys,
                    stored *values, int64_t tokens, int64_t query_heads, int64_t kv_heads, int64_t half,
                    int64_t page_size, int64_t page_stride, int64_t head_stride, int64_t norms_values,
                    float eps) {
    rope job = {qkv, rotation, query_gains, key_gains, slots, queries, keys, values,
                tokens, query_heads, kv_heads, half, page_size, page_stride, head_stride, norms_values, eps};
    run_tasks(rope_rows, &job, CEIL_DIV(tokens, TASK_TOKENS));
}
