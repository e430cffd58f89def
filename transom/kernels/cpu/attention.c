// Paged attention for a whole ragged batch, reading KV where it lies. KEY_DIM and VALUE_DIM are build flags.
//
// A task is one request, one KV head and a block of rows, where a row is a (query token, head in the group)
// pair. With many rows, vector lanes run across rows and softmax needs no shuffles. With few, as in decode,
// they run along the head. Keys outside a block's reach are never loaded, so they may hold anything.
#include "stored.h"

#define ROW_VECTORS 2
#define BLOCK_ROWS (ROW_VECTORS * LANES)
#define FEW_ROWS (LANES / 2)
#define RUN_KEYS 64  // keys between two softmax updates
#define TILE (LANES == 16 ? 8 : 4)
#define KEY_VECTORS CEIL_DIV(KEY_DIM, LANES)
#define VALUE_VECTORS CEIL_DIV(VALUE_DIM, LANES)
#define SLICE (VALUE_VECTORS % 16 ? VALUE_VECTORS : 16)  // a row's sums that are held in registers at once
#define NO_SCORE -1e30f  // finite, so that a row which has seen no key yet stays free of NaN
#define EACH_VECTOR UNROLL for (int v = 0; v < ROW_VECTORS; v++)

typedef struct {
    const element *queries;
    const stored *keys, *values;
    const float *sinks;
    element *out;
    const int32_t *query_starts, *lengths, *first_positions, *table_rows, *page_table, *lookahead;
    int64_t requests, query_heads, kv_heads, page_size, page_stride, head_stride, table_stride, window;
    float scale;
    const int64_t *first_tasks;  // per request
} batch;

typedef struct {
    const batch *b;
    const int32_t *pages;
    int64_t kv_head, rows;
    int64_t slot[BLOCK_ROWS];                      // token * query_heads + head
    int32_t first[BLOCK_ROWS], last[BLOCK_ROWS];  // the positions that each row sees; neither falls
} block;

typedef struct { const element *keys, *values; int64_t count; } run;

// FP8 is widened a run at a time, once for all of a block's rows. Other pools leave this untouched.
typedef struct { element keys[RUN_KEYS * KEY_DIM], values[RUN_KEYS * VALUE_DIM]; } run_scratch;

// The keys from `position` that are contiguous in memory.
INLINE run run_at(const block *k, int64_t position, int64_t end, run_scratch *scratch) {
    const batch *b = k->b;
    int64_t offset = position % b->page_size;
    int64_t base = k->pages[position / b->page_size] * b->page_stride + k->kv_head * b->head_stride;
    int64_t count = MIN(MIN(b->page_size - offset, RUN_KEYS), end - position);
    return (run){read_kv(b->keys + base + offset * KEY_DIM, scratch->keys, count * KEY_DIM),
                 read_kv(b->values + base + offset * VALUE_DIM, scratch->values, count * VALUE_DIM), count};
}

// A sink is a key with no value: it starts the running maximum, with a weight of one.
INLINE float initial_peak(const block *k, int64_t row) {
    return k->b->sinks ? k->b->sinks[k->slot[row] % k->b->query_heads] : NO_SCORE;
}

// What the products across rows multiply: single values, or with PAIRS, pairs of them.
#define PAIRED (PAIRS && KEY_DIM % 2 == 0 && VALUE_DIM % LANES == 0)
#if PAIRED
typedef pair factor;
#define PER_FACTOR 2
#define ADD_PRODUCT(sum, one, many) add_pairs(sum, one, (uvec)(many))

// In place: each two successive lines become one line of pairs.
INLINE void pair_lines(vec (*lines)[ROW_VECTORS], int64_t count) {
    for (int64_t i = 0; i < count; i += 2)
        EACH_VECTOR {
            uvec odd = i + 1 < count ? (uvec)lines[i + 1][v] : (uvec){0};
            lines[i / 2][v] = (vec)(((uvec)lines[i][v] + 0x8000) >> 16 | ((odd + 0x8000) & 0xffff0000));
        }
}

INLINE const factor *pair_values(const run *r, uvec *paired) {
    for (int64_t j = 0; j < r->count; j += 2)
        UNROLL for (int d = 0; d < VALUE_DIM; d += LANES) {
            uvec odd = j + 1 < r->count ? (uvec)load(r->values + (j + 1) * VALUE_DIM + d) : (uvec){0};
            paired[(j / 2 * VALUE_DIM + d) / LANES] = (uvec)load(r->values + j * VALUE_DIM + d) >> 16 | odd;
        }
    return (const factor *)paired;
}
#else
typedef element factor;
#define PER_FACTOR 1
#define ADD_PRODUCT(sum, one, many) ((sum) + widen(one) * (many))
#define pair_lines(lines, count)
#define pair_values(r, paired) ((r)->values)
#endif
#define KEY_FACTORS (KEY_DIM / PER_FACTOR)

// For `count` items, sums[item] = sums[item] * keep + the sum over steps of
// scalars[item, step] * columns[step]. Without `keep`, the old sums are not read.
INLINE void accumulate(vec (*sums)[ROW_VECTORS], int count, const vec *keep, const factor *scalars,
                       int64_t item_stride, int64_t step_stride, vec (*columns)[ROW_VECTORS], int64_t steps) {
    vec held[TILE][ROW_VECTORS];
    UNROLL for (int i = 0; i < count; i++)
        EACH_VECTOR {
            held[i][v] = splat(0);
            if (keep) held[i][v] = sums[i][v] * keep[v];
        }
    for (int64_t step = 0; step < steps; step++)
        UNROLL for (int i = 0; i < count; i++)
            EACH_VECTOR {
                factor scalar = scalars[i * item_stride + step * step_stride];
                held[i][v] = ADD_PRODUCT(held[i][v], scalar, columns[step][v]);
            }
    UNROLL for (int i = 0; i < count; i++) EACH_VECTOR sums[i][v] = held[i][v];
}

INLINE void accumulate_all(vec (*sums)[ROW_VECTORS], int64_t items, const vec *keep, const factor *scalars,
                           int64_t item_stride, int64_t step_stride, vec (*columns)[ROW_VECTORS],
                           int64_t steps) {
    int64_t i = 0;
    for (; i + TILE <= items; i += TILE)
        accumulate(sums + i, TILE, keep, scalars + i * item_stride, item_stride, step_stride, columns, steps);
    for (; i < items; i++)
        accumulate(sums + i, 1, keep, scalars + i * item_stride, item_stride, step_stride, columns, steps);
}

static void attend_across_rows(const block *k) {
    const batch *b = k->b;
    _Alignas(64) vec q[KEY_DIM][ROW_VECTORS], out[VALUE_DIM][ROW_VECTORS] = {0};
    _Alignas(64) vec scores[RUN_KEYS][ROW_VECTORS];
    vec peak[ROW_VECTORS], total[ROW_VECTORS], decay[ROW_VECTORS];
    for (int row = 0; row < BLOCK_ROWS; row++) {
        const element *query = b->queries + k->slot[row] * KEY_DIM;
        for (int d = 0; d < KEY_DIM; d++) q[d][row / LANES][row % LANES] = widen(query[d]);
        peak[row / LANES][row % LANES] = initial_peak(k, row);
        total[row / LANES][row % LANES] = b->sinks != NULL;
    }
    pair_lines(q, KEY_DIM);
    for (int32_t position = k->first[0], end = k->last[k->rows - 1] + 1; position < end;) {
        _Alignas(64) run_scratch scratch;
        run r = run_at(k, position, end, &scratch);
        accumulate_all(scores, r.count, NULL, (const factor *)r.keys, KEY_FACTORS, 1, q, KEY_FACTORS);
        int at_edge = position < k->first[k->rows - 1] || position + r.count - 1 > k->last[0];
        EACH_VECTOR {
            ivec first = ((const ivec *)k->first)[v], last = ((const ivec *)k->last)[v];
            vec top = peak[v], sum = {0};
            for (int32_t j = 0; j < r.count; j++) {
                scores[j][v] *= b->scale;
                if (at_edge) {
                    ivec seen = (first <= position + j) & (last >= position + j);
                    scores[j][v] = choose(seen, scores[j][v], splat(-INFINITY));
                }
                top = larger(top, scores[j][v]);
            }
            for (int j = 0; j < r.count; j++) sum += scores[j][v] = vector_exp(scores[j][v] - top);
            decay[v] = vector_exp(peak[v] - top);
            total[v] = total[v] * decay[v] + sum, peak[v] = top;
        }
        _Alignas(64) uvec paired[RUN_KEYS / 2 * VALUE_VECTORS];
        pair_lines(scores, r.count);
        accumulate_all(out, VALUE_DIM, decay, pair_values(&r, paired), 1, VALUE_DIM, scores,
                       CEIL_DIV(r.count, PER_FACTOR));
        position += r.count;
    }
    for (int d = 0; d < VALUE_DIM; d++) EACH_VECTOR out[d][v] /= total[v];
    for (int row = 0; row < k->rows; row++)
        for (int d = 0; d < VALUE_DIM; d++)
            b->out[k->slot[row] * VALUE_DIM + d] = narrow(out[d][row / LANES][row % LANES]);
}

typedef struct { vec q[KEY_VECTORS], out[VALUE_VECTORS], total; float peak; } row_state;

INLINE void attend_row_to_run(row_state *s, const run *r, int64_t from, int64_t to) {
    union { vec vectors[RUN_KEYS / LANES + 1]; float at[RUN_KEYS + LANES]; } scores;
    int64_t count = to - from;
    float top = s->peak;
    for (int64_t j = 0; j < count; j++) {
        const element *key = r->keys + (from + j) * KEY_DIM;
        vec dot = {0};
        UNROLL for (int d = 0; d < KEY_VECTORS; d++)
            dot += s->q[d] * load_some(key + d * LANES, KEY_DIM - d * LANES);
        for (size_t at = 0; at < VALUE_DIM * sizeof(element); at += 64)
            __builtin_prefetch((const char *)(r->values + (from + j) * VALUE_DIM) + at, 0, 2);
        scores.at[j] = lane_sum(dot);
        top = MAX(top, scores.at[j]);
    }
    *(vec *)(scores.at + count) = splat(-INFINITY);
    vec decay = vector_exp(splat(s->peak - top)), out[SLICE];
    s->total *= decay, s->peak = top;
    for (int j = 0; j * LANES < count; j++)
        s->total += scores.vectors[j] = vector_exp(scores.vectors[j] - top);
    UNROLL for (int first = 0; first < VALUE_VECTORS; first += SLICE) {
        UNROLL for (int d = 0; d < SLICE; d++) out[d] = s->out[first + d] * decay;
        for (int64_t j = 0; j < count; j++) {
            const element *value = r->values + (from + j) * VALUE_DIM + first * LANES;
            UNROLL for (int d = 0; d < SLICE; d++)
                out[d] += scores.at[j] * load_some(value + d * LANES, VALUE_DIM - (first + d) * LANES);
        }
        UNROLL for (int d = 0; d < SLICE; d++) s->out[first + d] = out[d];
    }
}

static void attend_along_heads(const block *k) {
    const batch *b = k->b;
    row_state states[FEW_ROWS];
    for (int row = 0; row < k->rows; row++) {
        states[row] = (row_state){.total = {b->sinks != NULL}, .peak = initial_peak(k, row)};
        const element *query = b->queries + k->slot[row] * KEY_DIM;
        for (int d = 0; d < KEY_DIM; d += LANES)
            states[row].q[d / LANES] = load_some(query + d, KEY_DIM - d) * b->scale;
    }
    for (int64_t position = k->first[0], end = k->last[k->rows - 1] + 1; position < end;) {
        _Alignas(64) run_scratch scratch;
        run r = run_at(k, position, end, &scratch);
        for (int row = 0; row < k->rows; row++) {
            int64_t from = MAX(k->first[row] - position, 0), to = MIN(k->last[row] + 1 - position, r.count);
            if (from < to) attend_row_to_run(&states[row], &r, from, to);
        }
        position += r.count;
    }
    for (int row = 0; row < k->rows; row++)
        for (int d = 0; d < VALUE_DIM; d += LANES) {
            vec mean = states[row].out[d / LANES] / lane_sum(states[row].total);
            store_some(b->out + k->slot[row] * VALUE_DIM + d, mean, VALUE_DIM - d);
        }
}

static void attend(const void *job, int64_t task) {
    const batch *b = job;
    int64_t request = 0, group = b->query_heads / b->kv_heads;
    while (b->first_tasks[request + 1] <= task) request++;
    int64_t start = b->query_starts[request], tokens = b->query_starts[request + 1] - start;
    int64_t blocks = CEIL_DIV(tokens * group, BLOCK_ROWS);
    int64_t from_end = b->first_tasks[request + 1] - 1 - task;  // the longest tasks go first
    int64_t first_row = from_end % blocks * BLOCK_ROWS;

    block k = {b, b->page_table + b->table_rows[request] * b->table_stride, from_end / blocks,
               MIN(tokens * group - first_row, BLOCK_ROWS)};
    for (int64_t i = 0; i < (k.rows <= FEW_ROWS ? k.rows : BLOCK_ROWS); i++) {
        int64_t row = first_row + MIN(i, k.rows - 1);  // spare lanes repeat the last row
        k.slot[i] = (start + row / group) * b->query_heads + k.kv_head * group + row % group;
        int64_t position = b->lengths[request] - tokens + row / group;
        k.first[i] = MAX(b->first_positions[request], b->window ? position - b->window + 1 : 0);
        k.last[i] = position + (b->lookahead ? b->lookahead[start + row / group] : 0);
    }
    if (k.rows <= FEW_ROWS) attend_along_heads(&k);
    else attend_across_rows(&k);
}

void attention(const element *queries, const stored *keys, const stored *values, const float *sinks,
               element *out, const int32_t *query_starts, const int32_t *lengths,
               const int32_t *first_positions, const int32_t *table_rows, const int32_t *page_table,
               const int32_t *lookahead, int64_t requests, int64_t query_heads, int64_t kv_heads,
               int64_t page_size, int64_t page_stride, int64_t head_stride, int64_t table_stride,
               int64_t window, float scale) {
    int64_t first_tasks[requests + 1];
    first_tasks[0] = 0;
    for (int64_t i = 0; i < requests; i++) {
        int64_t rows = (query_starts[i + 1] - query_starts[i]) * (query_heads / kv_heads);
        first_tasks[i + 1] = first_tasks[i] + CEIL_DIV(rows, BLOCK_ROWS) * kv_heads;
    }
    batch b = {queries, keys, values, sinks, out, query_starts, lengths, first_positions, table_rows,
               page_table, lookahead, requests, query_heads, kv_heads, page_size, page_stride, head_stride,
               table_stride, window, scale, first_tasks};
    run_tasks(attend, &b, first_tasks[requests]);
}
