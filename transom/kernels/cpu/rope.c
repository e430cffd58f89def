// RoPE with the KV write. KEY_DIM and VALUE_DIM are build flags.
#include "stored.h"

typedef struct {
    const element *qkv;
    const float *rotation;
    const int64_t *slots;
    element *queries;
    stored *keys, *values;
    int64_t tokens, query_heads, kv_heads, half, page_size, page_stride, head_stride;
} rope;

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
    FOR_TASK_TOKENS(j) {
        const element *q = j->qkv + token * (j->query_heads * KEY_DIM + j->kv_heads * (KEY_DIM + VALUE_DIM));
        const element *k = q + j->query_heads * KEY_DIM, *v = k + j->kv_heads * KEY_DIM;
        const float *rotation = j->rotation + token * 2 * j->half;
        for (int64_t head = 0; head < j->query_heads; head++)
            rotate(q + head * KEY_DIM, j->queries + (token * j->query_heads + head) * KEY_DIM, rotation,
                   j->half);
        if (j->slots[token] < 0) continue;
        int64_t page = j->slots[token] / j->page_size, offset = j->slots[token] % j->page_size;
        for (int64_t head = 0; head < j->kv_heads; head++) {
            int64_t base = page * j->page_stride + head * j->head_stride;
            element key[KEY_DIM];
            rotate(k + head * KEY_DIM, key, rotation, j->half);
            write_kv(j->keys + base + offset * KEY_DIM, key, KEY_DIM);
            write_kv(j->values + base + offset * VALUE_DIM, v + head * VALUE_DIM, VALUE_DIM);
        }
    }
}

void rope_and_write(const element *qkv, const float *rotation, const int64_t *slots, element *queries,
                    stored *keys, stored *values, int64_t tokens, int64_t query_heads, int64_t kv_heads,
                    int64_t half, int64_t page_size, int64_t page_stride, int64_t head_stride) {
    rope job = {qkv, rotation, slots, queries, keys, values,
                tokens, query_heads, kv_heads, half, page_size, page_stride, head_stride};
    run_tasks(rope_rows, &job, CEIL_DIV(tokens, TASK_TOKENS));
}
