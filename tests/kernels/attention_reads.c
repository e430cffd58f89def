// Walks attention's real plan for any number of threads, and counts in place of computing.
#include "../../transom/kernels/cpu/simd.h"

static int64_t threads;
#define thread_count() threads
#define attention(...) static inline unused(__VA_ARGS__)
#include "../../transom/kernels/cpu/attention.c"

// For one KV head, gives the keys read, the pairs of a row and a key, and the most pairs in one task.
void count_reads(const int32_t *query_starts, const int32_t *lengths, const int32_t *first_positions,
                 const int32_t *table_rows, const int32_t *page_table, const element *queries,
                 int64_t *counts, int64_t requests, int64_t heads, int64_t page_size, int64_t table_stride,
                 int64_t pool_threads) {
    threads = pool_threads;
    batch b = {.queries = queries, .query_starts = query_starts, .lengths = lengths,
               .first_positions = first_positions, .table_rows = table_rows, .page_table = page_table,
               .requests = requests, .query_heads = heads, .kv_heads = 1, .page_size = page_size,
               .table_stride = table_stride};
    plan p = make_plan(&b);
    task t;
    for (run r; claim(&p, &t, &r);) {
        int64_t pairs = 0;
        for (; r.position != NO_RUN; walk(&t, &r)) {
            counts[0] += r.seen.end - r.seen.begin;
            for (int32_t row = r.first_row; row < r.end_row; row++) {
                reach seen = seen_by(t.reaches + row, 1, r.position);
                pairs += MAX(seen.end - seen.begin, 0);
            }
        }
        counts[1] += pairs, counts[2] = MAX(counts[2], pairs);
    }
    free_plan(&p);
}
