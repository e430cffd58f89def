// `resolve` of resolve.py. Its thirty tensor operations would take a CPU a tenth of a large step's overhead.
#include <stdint.h>

#define FED_BACK -1

void resolve(int64_t *tokens, const int64_t *owners, const int64_t *places, int64_t *positions,
             const int64_t *slots, int64_t *starts, const int64_t *counts, const int64_t *first_window_positions,
             const int64_t *first_full_writes, const int64_t *attended, const int32_t *page_tables,
             const int64_t *next_positions, const int64_t *upcoming, int64_t *full_slots, int64_t *window_slots,
             int32_t *by_place, int64_t token_count, int64_t rows, int64_t place_count, int64_t pool_stride,
             int64_t table_stride, int64_t upcoming_stride, int64_t page_size) {
    for (int64_t row = 0; row < rows; row++)
        if (starts[row] == FED_BACK) starts[row] = next_positions[slots[row]];
    for (int64_t i = 0; i < token_count; i++) {
        int64_t row = owners[i], is_padding = places[i] < 0, place = is_padding ? 0 : places[i];
        if (tokens[i] == FED_BACK) tokens[i] = upcoming[slots[row] * upcoming_stride + place];
        int64_t position = positions[i] = starts[row] + place, offset = position % page_size;
        const int32_t *page = page_tables + slots[row] * table_stride + position / page_size;
        full_slots[i] = is_padding || position < first_full_writes[row] ? -1 : page[0] * page_size + offset;
        window_slots[i] = is_padding ? -1 : page[pool_stride] * page_size + offset;
    }
    for (int64_t i = 0; i < place_count; i++) {
        by_place[i] = starts[attended[i]] + counts[attended[i]];
        by_place[place_count + i] = slots[attended[i]];
        by_place[2 * place_count + i] = first_window_positions[attended[i]];
    }
}
