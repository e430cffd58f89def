// Paged attention for a whole ragged batch, reading KV where it lies.
//
// A task is one block of rows and one KV head, or one segment of those. It walks the block's runs in order.
// Neighbouring requests that have a run in the same pages read it once, and each row goes on from there into
// its own pages.
#include "attention_plan.h"
#include "attention_tile.h"

#define NO_RUN INT32_MAX  // the position after a task's last run
#define LOG2_E 1.44269504089f
#define FETCHES_PER_READ (KEY_FACTORS / LANES * RUN_VECTORS + RUN_VECTORS / PER_FACTOR)

typedef struct {
    const batch *b;
    const block *k;
    int64_t kv_head, split;
    int64_t slots[BLOCK_ROWS];  // token * query_heads + head
    reach reaches[BLOCK_ROWS];
    float query_scales[BLOCK_ROWS];
    query queries[BLOCK_ROWS];
    int32_t position, part, row, end;  // how far the walk has come, and where it ends
} task;

static void read_rows(task *t) {
    const batch *b = t->b;
    int32_t group = group_of(b), row = 0;
    for (const part *p = t->k->parts; row < t->k->rows; p++)
        for (int32_t i = p->first_row; i < p->first_row + p->rows; i++, row++) {
            int32_t token = b->query_starts[p->request] + i / group;
            t->slots[row] = token * b->query_heads + t->kv_head * group + i % group;
            t->reaches[row] = reach_of(b, p->request, token);
            const element *line = b->queries + t->slots[row] * KEY_DIM;
            t->query_scales[row] = read_query(line, t->queries + row) * b->scale * LOG2_E;
        }
}

// The keys of the run at `position` that any of these rows sees. They must be rows of one request.
INLINE reach seen_by(const reach *rows, int32_t count, int32_t position) {
    return (reach){MAX(rows[0].begin - position, 0), MIN(rows[count - 1].end - position, RUN_KEYS)};
}

static void locate_keys(const task *t, const int32_t *pages, run *r) {
    static const stored zeros[MAX(KEY_DIM, VALUE_DIM)];
    const batch *b = t->b;
    if (r->seen.end - r->seen.begin < RUN_KEYS)
        for (int j = 0; j < RUN_KEYS; j++) r->keys[j] = r->values[j] = zeros;
    for (int32_t j = r->seen.begin, size = b->page_size; j < r->seen.end;) {
        int64_t base = pages[(r->position + j) / size] * b->page_stride + t->kv_head * b->head_stride;
        for (int32_t offset = (r->position + j) % size; offset < size && j < r->seen.end; offset++, j++) {
            r->keys[j] = b->keys + base + offset * KEY_DIM;
            r->values[j] = b->values + base + offset * VALUE_DIM;
        }
    }
}

// Whether the walk's next part sees the same keys of the run, in the same pages.
static int shares_run(const task *t, const int32_t *pages, const run *r) {
    const part *p = t->k->parts + t->part;
    reach seen = seen_by(t->reaches + t->row, p->rows, r->position);
    if (seen.begin != r->seen.begin || seen.end != r->seen.end) return 0;
    int32_t size = t->b->page_size, last = (r->position + seen.end - 1) / size;
    for (int32_t page = (r->position + seen.begin) / size; page <= last; page++)
        if (pages_of(t->b, p->request)[page] != pages[page]) return 0;
    return 1;
}

// Finds the next run, and the rows that share it.
NO_INLINE void walk(task *t, run *r) {
    for (; t->position < t->end; t->position += RUN_KEYS, t->part = t->row = 0)
        while (t->part < t->k->part_count) {
            const part *p = t->k->parts + t->part++;
            r->position = t->position, r->first_row = t->row;
            r->seen = seen_by(t->reaches + t->row, p->rows, t->position);
            t->row += p->rows;
            if (r->seen.begin >= r->seen.end) continue;
            const int32_t *pages = pages_of(t->b, p->request);
            while (t->part < t->k->part_count && shares_run(t, pages, r))
                t->row += t->k->parts[t->part++].rows;
            r->end_row = t->row;
            locate_keys(t, pages, r);
            return;
        }
    r->position = NO_RUN, r->seen = (reach){0, 0};
}

INLINE int sees_run(const reach *rows, int32_t count, int32_t position) {
    for (int32_t i = 0; i < count; i++)
        if (rows[i].begin < position + RUN_KEYS && rows[i].end > position) return 1;
    return 0;
}

NO_INLINE void attend_run(const task *t, const run *r, const run *next, row_state *states) {
    int32_t fetches = FETCHES_PER_READ + CEIL_DIV(r->end_row - r->first_row, TILE_ROWS) * FETCHES_PER_TILE;
    fetcher f = {next, CEIL_DIV(RUN_KEYS, fetches)};
    run_factors kv;
    read_keys(r, &kv, &f);
    if (!is_ready_as_stored(t->b)) read_values(r, &kv, &f);
    else kv.values = (const uvec *)(r->values[r->seen.begin] - r->seen.begin * VALUE_DIM);
    tile few;
    for (int32_t row = r->first_row; row < r->end_row; row += few.rows) {
        few.rows = next_tile_rows(r->end_row - row);
        few.states = states + row, few.reaches = t->reaches + row;
        few.queries = t->queries + row, few.query_scales = t->query_scales + row;
        if (sees_run(few.reaches, few.rows, r->position)) attend_tile(&few, r->position, &kv, &f);
    }
    f.keys_at_once = RUN_KEYS;
    fetch(&f);
}

// A sink is a key with no value, which comes before all segments.
static void begin_with_sinks(const task *t, row_state *merged) {
    empty_states(merged, t->k->rows);
    for (int32_t row = 0; t->b->sinks && row < t->k->rows; row++)
        merged[row].peak = t->b->sinks[t->slots[row] % t->b->query_heads] * LOG2_E, merged[row].total[0] = 1;
}

static void write_rows(const task *t, const row_state *merged) {
    for (int32_t row = 0; row < t->k->rows; row++) {
        const vec *out = merged[row].out;
        float share = 1 / spread_sum(merged[row].total)[0];
        for (int i = 0; i < VALUE_CHUNKS; i++) {
            chunk mean = {out[2 * i] * share, out[2 * i + 1] * share};
            store_chunk(t->b->out + t->slots[row] * VALUE_DIM, VALUE_DIM, i, mean);
        }
    }
}

// Makes `t` the plan's next task and finds its first run, unless none is left.
NO_INLINE task *claim(plan *p, task *t, run *first) {
    int64_t number = --p->unclaimed;  // later rows and segments take longer, so they go first
    if (number < 0) return NULL;
    t->b = p->b, t->k = block_of(p, number);
    t->kv_head = (number - t->k->first_task) % p->b->kv_heads;
    t->split = (number - t->k->first_task) / p->b->kv_heads;
    reach keys = t->k->keys;
    for (int64_t i = 0; i < t->split; i++) keys.begin = segment_end(keys.begin);
    t->end = t->k->partials ? MIN(keys.end, segment_end(keys.begin)) : keys.end;
    t->position = keys.begin / RUN_KEYS * RUN_KEYS, t->part = t->row = 0;
    read_rows(t);
    walk(t, first);
    return t;
}

// The last of a block's splits to end merges them all.
static void end_split(const task *t, row_state *merged) {
    const block *k = t->k;
    if (++k->ended[t->kv_head] < k->splits) return;
    begin_with_sinks(t, merged);
    for (int64_t i = 0; i < k->splits; i++) merge(merged, partials_of(k, t->kv_head, i), k->rows);
    write_rows(t, merged);
}

// Each thread takes its next task just before its last run, so that it never stops fetching.
static void attend_tasks(const void *job, int64_t thread) {
    plan *p = (plan *)job;
    task tasks[2], *t, *following;
    run runs[2], *r = runs, *next = runs + 1;
    row_state merged[BLOCK_ROWS], segment[BLOCK_ROWS];
    if ((t = claim(p, tasks, r))) fetch(&(fetcher){r, RUN_KEYS});
    for (; t; t = following) {
        const block *k = t->k;
        row_state *states = k->partials ? partials_of(k, t->kv_head, t->split) : segment;
        if (!k->partials) begin_with_sinks(t, merged);
        empty_states(states, k->rows);
        for (following = t; following == t;) {
            walk(t, next);
            int ends_segment = next->position >= segment_end(r->position);
            if (next->position == NO_RUN) following = claim(p, tasks + (t == tasks), next);
            if (r->position != NO_RUN) attend_run(t, r, next, states);
            if (ends_segment && !k->partials) merge(merged, states, k->rows);
            run *done = r;
            r = next, next = done;
        }
        if (k->partials) end_split(t, merged);
        else write_rows(t, merged);
    }
}

void attention(const element *queries, const stored *keys, const stored *values, const float *sinks,
               element *out, const int32_t *query_starts, const int32_t *lengths,
               const int32_t *first_positions, const int32_t *table_rows, const int32_t *page_table,
               const int32_t *lookahead, int64_t requests, int64_t query_heads, int64_t kv_heads,
               int64_t page_size, int64_t page_stride, int64_t head_stride, int64_t table_stride,
               int64_t window, float scale) {
    batch b = {queries, keys, values, sinks, out, query_starts, lengths, first_positions, table_rows,
               page_table, lookahead, requests, query_heads, kv_heads, page_size, page_stride, head_stride,
               table_stride, window, scale};
    plan p = make_plan(&b);
    run_tasks(attend_tasks, &p, MIN(p.tasks, thread_count()));
    free_plan(&p);
}
