// What the parts of attention share. KEY_DIM and VALUE_DIM are build flags.
//
// A row is a query token with one of the heads that read a KV head. Its keys come in runs, and its runs in
// segments, both at fixed positions. Each segment has a softmax of its own, and they are merged in order.
// So a row's result has the same bits whichever rows, requests and threads it shares the work with.
#pragma once
#include "attention_lanes.h"
#include "stored.h"

#define RUN_KEYS 64
#define LEAST_SEGMENT_KEYS 256
#define TILE_ROWS 6  // whose sums are held in registers at once
#define BLOCK_ROWS (KEY_DIM + VALUE_DIM <= 128 ? 192 : KEY_DIM + VALUE_DIM <= 512 ? 96 : 36)
#define RUN_VECTORS (RUN_KEYS / LANES)
#define KEY_CHUNKS CEIL_DIV(KEY_DIM, CHUNK)
#define VALUE_CHUNKS CEIL_DIV(VALUE_DIM, CHUNK)
#define VALUE_VECTORS (2 * VALUE_CHUNKS)
#define NO_INLINE static __attribute__((noinline))

typedef struct {
    const element *queries;
    const stored *keys, *values;
    const float *sinks;
    element *out;
    const int32_t *query_starts, *lengths, *first_positions, *table_rows, *page_table, *lookahead;
    int64_t requests, query_heads, kv_heads, page_size, page_stride, head_stride, table_stride, window;
    float scale;
} batch;

// Positions from `begin` and before `end`.
typedef struct { int32_t begin, end; } reach;

// A row's softmax so far. Its weights are 2^(score - peak), and `total` has their sums lane by lane.
typedef struct { _Alignas(64) vec out[VALUE_VECTORS]; vec total; float peak; } row_state;

INLINE int32_t group_of(const batch *b) { return b->query_heads / b->kv_heads; }

INLINE const int32_t *pages_of(const batch *b, int32_t request) {
    return b->page_table + b->table_rows[request] * b->table_stride;
}

// Neither bound falls from one of a request's tokens to the next.
INLINE reach reach_of(const batch *b, int32_t request, int32_t token) {
    int32_t position = b->lengths[request] - (b->query_starts[request + 1] - token);
    return (reach){MAX(b->first_positions[request], b->window ? position - b->window + 1 : 0),
                   position + 1 + (b->lookahead ? b->lookahead[token] : 0)};
}

// Four segments double the position, so that a long context has few to keep.
INLINE int64_t segment_end(int64_t position) {
    int64_t size = LEAST_SEGMENT_KEYS;
    while (8 * size <= position) size *= 2;
    return (position | (size - 1)) + 1;
}
