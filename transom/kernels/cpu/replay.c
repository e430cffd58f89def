// Repeats a run of kernels' calls, with no Python between them.
#include <stdint.h>

#define MOST_WORDS 32
#define MOST_FLOATS 8

// On x86-64 and ARM64 Linux, pointers and integers are passed alike and apart from floats, and a function
// ignores surplus arguments. So one type of call suits every kernel.
#define EIGHT(type) type, type, type, type, type, type, type, type
#define EIGHT_OF(v, i) v[i], v[i + 1], v[i + 2], v[i + 3], v[i + 4], v[i + 5], v[i + 6], v[i + 7]

typedef struct {
    void (*function)(EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t), EIGHT(float));
    int64_t words[MOST_WORDS];
    float floats[MOST_FLOATS];
} call;

void replay(const call *calls, int64_t count) {
    for (const call *c = calls; c < calls + count; c++)
        c->function(EIGHT_OF(c->words, 0), EIGHT_OF(c->words, 8), EIGHT_OF(c->words, 16),
                    EIGHT_OF(c->words, 24), EIGHT_OF(c->floats, 0));
}
