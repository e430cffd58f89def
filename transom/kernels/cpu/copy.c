// Gathers scattered pages. Sizes are in bytes, and a task is one page.
#include "simd.h"

typedef struct {
    char *target;
    const int64_t *target_pages;
    const char *source;
    const int64_t *source_pages;
    int64_t heads, page_stride, head_stride, run;
} gather;

static void copy_page(const void *job, int64_t page) {
    const gather *j = job;
    for (int64_t offset = 0; offset < j->heads * j->head_stride; offset += j->head_stride)
        memcpy(j->target + j->target_pages[page] * j->page_stride + offset,
               j->source + j->source_pages[page] * j->page_stride + offset, j->run);
}

void copy_pages(char *target, const int64_t *target_pages, const char *source, const int64_t *source_pages,
                int64_t pages, int64_t heads, int64_t page_stride, int64_t head_stride, int64_t run) {
    gather job = {target, target_pages, source, source_pages, heads, page_stride, head_stride, run};
    run_tasks(copy_page, &job, pages);
}
