// Cuts a batch into blocks of rows, each of which reads its keys once. Requests whose page tables begin
// alike become neighbours, so groups within groups need no more than a sort. No choice here changes a result.
#pragma once
#include <stdatomic.h>
#include <stdio.h>

#include "attention.h"

#define READING_COST 16     // of a key, as a number of rows that attend to it
#define LEAST_CUT_ROWS 24   // a request is not cut finer than this for the threads' sake
#define TASKS_PER_THREAD 8  // a block that is too costly for this is split by segment
#define PARTIAL_BYTES_PER_HELPER (16 << 20)

// Successive rows of one request.
typedef struct { int32_t request, first_row, rows; } part;

typedef struct {
    const part *parts;
    int32_t part_count, rows;
    reach keys;
    double cost;                 // for one KV head
    int64_t first_task, splits;  // it has a task for each KV head and split
    row_state *partials;         // [KV head][split][row], if there are several splits
    _Atomic int32_t *ended;      // likewise: how many of each KV head's splits are done
} block;

typedef struct {
    const batch *b;
    part *parts;
    block *blocks;
    int64_t part_count, block_count, tasks;
    _Atomic int64_t unclaimed;
} plan;

typedef struct {
    const int32_t *pages;
    int32_t request, rows, whole_pages;
    int32_t keys, shared_keys;  // that its last row sees, and that it has in common with the entry before
} entry;

static void *allocate(size_t bytes) {
    void *memory = aligned_alloc(64, (bytes / 64 + 1) * 64);
    if (memory) return memory;
    fprintf(stderr, "attention could not allocate %zu bytes\n", bytes);
    abort();
}

static int compare_pages(const void *left, const void *right) {
    const entry *a = left, *b = right;
    int order = memcmp(a->pages, b->pages, MIN(a->whole_pages, b->whole_pages) * sizeof *a->pages);
    return order ? order : a->whole_pages - b->whole_pages;
}

// Lists the requests that have queries, with those that share the most pages next to each other.
static int64_t list_requests(const batch *b, entry *entries) {
    int64_t count = 0;
    for (int32_t request = 0; request < b->requests; request++) {
        int32_t end = b->query_starts[request + 1], tokens = end - b->query_starts[request];
        if (!tokens) continue;
        reach last = reach_of(b, request, end - 1);
        entries[count++] = (entry){pages_of(b, request), request, tokens * group_of(b),
                                   b->lengths[request] / b->page_size, last.end - last.begin};
    }
    if (b->window) return count;
    qsort(entries, count, sizeof *entries, compare_pages);
    for (entry *e = entries + 1; e < entries + count; e++) {
        int32_t same = 0, most = MIN(e[-1].whole_pages, e->whole_pages);
        while (same < most && e[-1].pages[same] == e->pages[same]) same++;
        e->shared_keys = MIN(same * b->page_size, e->keys) / RUN_KEYS * RUN_KEYS;
    }
    return count;
}

INLINE double cost_of(const entry *e, int32_t rows, int32_t shared_keys) {
    return (double)rows * e->keys + READING_COST * (double)(e->keys - shared_keys);
}

// The most that a block may cost. It can be split among threads later only if it has many keys.
INLINE double cost_limit(const entry *e, double task_cost) {
    return 2 * task_cost * MIN(CEIL_DIV(e->keys, LEAST_SEGMENT_KEYS), 8);
}

// The part joins the last block if it shares keys with it, and there is room.
static void add_part(plan *p, const entry *e, int32_t first_row, int32_t rows, double limit) {
    const batch *b = p->b;
    int32_t start = b->query_starts[e->request];
    reach keys = {reach_of(b, e->request, start + first_row / group_of(b)).begin,
                  reach_of(b, e->request, start + (first_row + rows - 1) / group_of(b)).end};
    part *added = p->parts + p->part_count++;
    *added = (part){e->request, first_row, rows};
    block *last = rows == e->rows && e->shared_keys ? p->blocks + p->block_count - 1 : NULL;
    double cost = cost_of(e, rows, e->shared_keys);
    if (last && last->rows + rows <= BLOCK_ROWS && last->cost + cost <= limit) {
        last->part_count++, last->rows += rows, last->cost += cost;
        last->keys = (reach){MIN(last->keys.begin, keys.begin), MAX(last->keys.end, keys.end)};
    } else {
        p->blocks[p->block_count++] = (block){added, 1, rows, keys, cost_of(e, rows, 0)};
    }
}

static void add_request(plan *p, const entry *e, double task_cost) {
    double limit = cost_limit(e, task_cost);
    int32_t most = MIN(MAX(limit / e->keys, LEAST_CUT_ROWS), BLOCK_ROWS);
    most -= most % TILE_ROWS;
    int32_t even = CEIL_DIV(e->rows, CEIL_DIV(e->rows, most) * TILE_ROWS) * TILE_ROWS;
    for (int32_t row = 0; row < e->rows; row += even) add_part(p, e, row, MIN(even, e->rows - row), limit);
}

static void number_tasks(plan *p, double task_cost) {
    int64_t heads = p->b->kv_heads, room = MIN(thread_count() - 1, 4) * PARTIAL_BYTES_PER_HELPER;
    for (block *k = p->blocks; k < p->blocks + p->block_count; k++) {
        int64_t segments = 0;
        for (int64_t at = k->keys.begin; k->cost > task_cost && at < k->keys.end; at = segment_end(at))
            segments++;
        int64_t states = heads * segments * k->rows, bytes = states * sizeof(row_state);
        k->first_task = p->tasks, k->splits = 1;
        if (segments > 1 && bytes <= room) {
            k->splits = segments, room -= bytes;
            k->partials = allocate(bytes + heads * sizeof *k->ended);
            k->ended = (_Atomic int32_t *)(k->partials + states);
            for (int64_t head = 0; head < heads; head++) atomic_init(k->ended + head, 0);
        }
        p->tasks += heads * k->splits;
    }
}

static plan make_plan(const batch *b) {
    entry *entries = allocate(b->requests * sizeof *entries);
    int64_t count = list_requests(b, entries), most_parts = 0;
    double cost = 0;
    for (const entry *e = entries; e < entries + count; e++) {
        cost += cost_of(e, e->rows, e->shared_keys) * b->kv_heads;
        most_parts += CEIL_DIV(e->rows, LEAST_CUT_ROWS);
    }
    double task_cost = cost / (thread_count() * TASKS_PER_THREAD);
    plan p = {b, allocate(most_parts * sizeof(part)), allocate(most_parts * sizeof(block))};
    for (const entry *e = entries; e < entries + count; e++) add_request(&p, e, task_cost);
    number_tasks(&p, task_cost);
    p.unclaimed = p.tasks;
    free(entries);
    return p;
}

static void free_plan(const plan *p) {
    for (int64_t i = 0; i < p->block_count; i++) free(p->blocks[i].partials);
    free(p->blocks), free(p->parts);
}

INLINE row_state *partials_of(const block *k, int64_t kv_head, int64_t split) {
    return k->partials + (kv_head * k->splits + split) * k->rows;
}

static const block *block_of(const plan *p, int64_t task) {
    int64_t low = 0, high = p->block_count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (p->blocks[middle].first_task <= task) low = middle;
        else high = middle;
    }
    return p->blocks + low;
}
