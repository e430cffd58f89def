// Work in blocks of rows and panels of weights, where a block's rows are first put into a product's own form.
#pragma once
#include "simd.h"

typedef struct {
    int64_t blocks, panels, operand_bytes;
    void (*prepare)(const void *job, int64_t block, void *operands);
    void (*multiply)(const void *job, int64_t block, int64_t panel, const void *operands);
} grid;

void run_grid(const grid *work, const void *job);
