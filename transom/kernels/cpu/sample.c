// Chooses a token for each line of logits, as `Kernels.sample` defines it and `triton/sample.py` explains.
#include "simd.h"

#define GREEDY_BELOW 1e-5
#define UNIFORM_SCALE 0x1.fffffep-32f
#define TASK_LOGITS 32768

typedef struct {
    const float *logits;
    const double *temperatures;
    const int64_t *seeds, *positions;
    const double *filters;
    int64_t *tokens;
    int64_t lines, size, task_lines;
} job;

typedef struct {
    const float *logits;
    int64_t size;
    float best, coldness;  // the largest logit, and one over the temperature
} line;

INLINE vec load_logits(const line *l, int64_t first) {
    if (first + LANES <= l->size) return load(l->logits + first);
    vec v = splat(-INFINITY);
    for (int i = 0; i < l->size - first; i++) v[i] = l->logits[first + i];
    return v;
}

INLINE int any(ivec mask) {
    union { ivec whole; uint64_t parts[LANES / 2]; } split = {mask};
    uint64_t bits = 0;
    UNROLL for (int i = 0; i < LANES / 2; i++) bits |= split.parts[i];
    return bits != 0;
}

INLINE vec weigh(const line *l, vec logits) { return vector_exp((logits - l->best) * l->coldness); }

INLINE uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

INLINE vec uniform_noise(uint64_t stream, uvec tokens) {
    uvec bits = tokens * 0x9E3779B9 + (uint32_t)stream;
    bits = (bits ^ bits >> 16) * 0x85EBCA6B + (uint32_t)(stream >> 32);
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return (__builtin_convertvector((ivec)((bits ^ bits >> 16) >> 1), vec) + 0.5f) * UNIFORM_SCALE;
}

// The best value in each lane so far, and the first token of the vector that had it.
typedef struct { vec values; ivec firsts; } leaders;

INLINE void compete(leaders *best, vec values, int32_t first) {
    best->firsts = (ivec)choose(values > best->values, (vec)(first + (ivec){0}), (vec)best->firsts);
    best->values = larger(values, best->values);
}

INLINE int64_t winner(const leaders *best) {
    float most = -INFINITY;
    int32_t token = INT32_MAX;
    UNROLL for (int i = 0; i < LANES; i++) most = MAX(most, best->values[i]);
    UNROLL for (int i = 0; i < LANES; i++)
        token = MIN(token, best->values[i] == most ? best->firsts[i] + i : INT32_MAX);
    return token;
}

static int64_t first_best(const line *l) {
    leaders best = {splat(-INFINITY)};
    for (int32_t first = 0; first < l->size; first += LANES) compete(&best, load_logits(l, first), first);
    return winner(&best);
}

// -log(1 - u), with 1 - u as m * 2^e and log m as 2 atanh((m - 1) / (m + 1)). A small u keeps its digits.
INLINE vec exponential(vec u) {
    ivec e = ((ivec)(1 - u) - 0x3f3504f3) >> 23;  // the bits of the root of a half
    vec less_one = choose(e == 0, -u, (vec)((uvec)(1 - u) - ((uvec)e << 23)) - 1);
    vec s = less_one / (less_one + 2), t = s * s;
    vec series = (((t * (1.0f / 9) + 1.0f / 7) * t + 1.0f / 5) * t + 1.0f / 3) * t + 1;
    return -0.69314718056f * __builtin_convertvector(e, vec) - 2 * s * series;
}

// Bisects, and moves each end on to a logit that exists.
static float kth_largest(const line *l, int64_t k) {
    float low = -INFINITY, high = l->best;
    while (low < high) {
        float middle = low / 2 + high / 2, pivot = low < middle && middle < high ? middle : low;
        ivec counts = {0};
        vec over = splat(INFINITY), under = splat(-INFINITY);
        for (int64_t first = 0; first < l->size; first += LANES) {
            vec x = load_logits(l, first);
            counts -= x > pivot;
            over = choose((x > pivot) & (x < over), x, over);
            under = choose((x <= pivot) & (x > under), x, under);
        }
        int64_t count = 0;
        float next = INFINITY, previous = -INFINITY;
        for (int i = 0; i < LANES; i++)
            count += counts[i], next = MIN(next, over[i]), previous = MAX(previous, under[i]);
        if (count == k) return next;
        if (count > k) low = next;
        else high = previous;
    }
    return high;
}

// The winner among the logits of at least `least` and above `rejected`.
static int64_t draw(const line *l, uint64_t stream, float least, float rejected, float min_p) {
    uvec lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    leaders best = {0};
    for (int32_t first = 0; first < l->size; first += LANES) {
        vec x = load_logits(l, first), weights = weigh(l, x);
        vec uniform = uniform_noise(stream, lanes + (uint32_t)first);
        // The noise is at least `uniform`, so only a few tokens need their logarithm.
        ivec may_win = (x >= least) & (x > rejected) & (weights >= min_p) & (weights > best.values * uniform);
        if (any(may_win)) compete(&best, choose(may_win, weights / exponential(uniform), splat(0)), first);
    }
    return winner(&best);
}

static int outside_top_p(const line *l, float logit, float least, float top_p) {
    if (top_p >= 1 || !(logit < l->best)) return 0;
    double above = 0, total = 0;
    for (int64_t start = 0; start < l->size; start += 64 * LANES) {  // long float sums would lose the tail
        vec some_above = {0}, some = {0};
        for (int64_t first = start; first < MIN(start + 64 * LANES, l->size); first += LANES) {
            vec x = load_logits(l, first), weights = weigh(l, x);
            some_above += choose(x > logit, weights, splat(0));
            some += choose(x >= least, weights, splat(0));
        }
        above += lane_sum(some_above), total += lane_sum(some);
    }
    return above >= top_p * total;
}

static int64_t sample_line(const job *j, int64_t index) {
    line l = {j->logits + index * j->size, j->size};
    int64_t token = first_best(&l);
    l.best = l.logits[token];
    if (!(j->temperatures[index] >= GREEDY_BELOW && isfinite(l.best))) return token;
    l.coldness = 1 / (float)j->temperatures[index];
    const double *filters = j->filters ? j->filters + 3 * index : (const double[]){0, 1, 0};
    float least = filters[0] > 0 && filters[0] < l.size ? kth_largest(&l, filters[0]) : -INFINITY;
    uint64_t stream = mix(mix(j->seeds[index]) + j->positions[index]);
    for (float rejected = -INFINITY;; rejected = l.logits[token]) {
        token = draw(&l, stream, least, rejected, filters[2]);
        if (!(l.logits[token] > rejected && outside_top_p(&l, l.logits[token], least, filters[1])))
            return token;
    }
}

static void sample_lines(const void *work, int64_t task) {
    const job *j = work;
    for (int64_t index = task * j->task_lines; index < MIN((task + 1) * j->task_lines, j->lines); index++)
        j->tokens[index] = sample_line(j, index);
}

void sample(const float *logits, const double *temperatures, const int64_t *seeds, const int64_t *positions,
            const double *filters, int64_t *tokens, int64_t lines, int64_t size) {
    job j = {logits, temperatures, seeds, positions, filters, tokens, lines, size, CEIL_DIV(TASK_LOGITS, size)};
    run_tasks(sample_lines, &j, CEIL_DIV(lines, j.task_lines));
}
