// Each thread takes a run of successive panels, so that what it prefetches is its own, and then helps the
// others. It prepares a block's operands for itself, so they are in its cache and it waits for no thread.
#include "grid.h"

#include <stdatomic.h>

typedef struct { _Alignas(64) _Atomic int64_t next; int64_t end; } share;
typedef struct { const grid *work; const void *job; share *shares; int64_t count; } division;

static void run_share(const void *job, int64_t own) {
    const division *d = job;
    const grid *work = d->work;
    void *operands = thread_memory(work->operand_bytes);
    int64_t prepared = -1;
    for (int64_t turn = 0; turn < d->count; turn++) {
        share *s = d->shares + (own + turn) % d->count;
        for (int64_t cell; s->next < s->end && (cell = s->next++) < s->end;) {
            int64_t block = cell / work->panels;
            if (block != prepared) work->prepare(d->job, prepared = block, operands);
            work->multiply(d->job, block, cell % work->panels, operands);
        }
    }
}

// A step is recorded on padding, whose products nobody reads.
static _Thread_local int64_t skipping;
void skip_grids(int64_t skip) { skipping = skip; }

void run_grid(const grid *work, const void *job) {
    int64_t cells = work->blocks * work->panels, count = MIN(cells, thread_count());
    if (!cells || skipping) return;
    share shares[count];
    for (int64_t i = 0; i < count; i++) {
        atomic_init(&shares[i].next, cells * i / count);
        shares[i].end = cells * (i + 1) / count;
    }
    run_tasks(run_share, &(division){work, job, shares, count}, count);
}
