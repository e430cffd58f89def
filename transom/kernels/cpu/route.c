// Chooses each token's experts from a router's logits. SOFTMAX is a build flag; without it, sigmoids score.
#include <float.h>

#include "simd.h"

typedef struct {
    const float *logits, *choice_bias, *expert_scales;
    const uint8_t *live;
    int32_t *chosen;
    float *shares;
    int64_t tokens, experts, choices, normalise;
    float scale;
} routing;

// `affinity` has room for whole vectors.
INLINE void score(const float *logits, int64_t experts, float *affinity) {
#if SOFTMAX
    float top = -INFINITY, total = 0;
    for (int64_t i = 0; i < experts; i++) top = MAX(top, logits[i]);
    for (int64_t i = 0; i < experts; i += LANES)
        *(vec *)(affinity + i) = vector_exp(load_some_floats(logits + i, experts - i) - top);
    for (int64_t i = 0; i < experts; i++) total += affinity[i];
    for (int64_t i = 0; i < experts; i += LANES) *(vec *)(affinity + i) /= total;
#else
    for (int64_t i = 0; i < experts; i += LANES)
        *(vec *)(affinity + i) = 1.0f / (1.0f + vector_exp(-load_some_floats(logits + i, experts - i)));
#endif
}

static void choose_for_token(const routing *j, int64_t token) {
    float *shares = j->shares + token * j->choices;
    float affinity[j->experts + LANES], merit[j->experts + LANES], total = 0;
    score(j->logits + token * j->experts, j->experts, affinity);
    for (int64_t i = 0; i < j->experts; i += LANES) {
        vec bias = load_some_floats(j->choice_bias + i, j->experts - i);
        // NaN becomes a number, so that any token gets distinct experts.
        *(vec *)(merit + i) = larger(*(vec *)(affinity + i) + bias, splat(-FLT_MAX));
    }
    for (int64_t choice = 0; choice < j->choices; choice++) {
        int64_t best = 0;
        float top = -INFINITY;
        for (int64_t i = 0; i < j->experts; i++)
            if (merit[i] > top) top = merit[i], best = i;
        merit[best] = -INFINITY;
        j->chosen[token * j->choices + choice] = best;
        total += affinity[best];
        shares[choice] = affinity[best] * (j->expert_scales ? j->expert_scales[best] : 1);
    }
    for (int64_t choice = 0; choice < j->choices; choice++)
        shares[choice] = shares[choice] / (j->normalise ? total + 1e-20f : 1) * j->scale;
}

static void choose_experts(const void *job, int64_t task) {
    const routing *j = job;
    FOR_TASK_TOKENS(j) {
        if (!j->live || j->live[token]) choose_for_token(j, token);
        else for (int64_t i = token * j->choices; i < (token + 1) * j->choices; i++)
            j->chosen[i] = -1, j->shares[i] = 0;
    }
}

void route(const float *logits, const float *choice_bias, const float *expert_scales, const uint8_t *live,
           int32_t *chosen, float *shares, int64_t *tally, int64_t tokens, int64_t experts, int64_t choices,
           int64_t normalise, float scale) {
    routing job = {logits, choice_bias, expert_scales, live, chosen, shares,
                   tokens, experts, choices, normalise, scale};
    run_tasks(choose_experts, &job, CEIL_DIV(tokens, TASK_TOKENS));
    for (int64_t i = 0; i < tokens * choices; i++)
        if (chosen[i] >= 0) tally[chosen[i]]++;
}
