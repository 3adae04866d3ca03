/* Fused attention with grouped queries, over paged keys and values: the scores are never held whole. */
#pragma once

#include <stdbool.h>

#include "kernels.h"
#include "simd.h"

typedef struct {
    float *queries;            /* [all the rows][heads][head_size]; the result takes their place */
    const Sequence *sequences; /* Their pages already hold the new rows. */
    int count;
    int layer; /* within a page */
    int heads, key_heads, head_size;
    bool causal;
} Attention;

/* Its value lies PAGE_TOKENS * head_size further on. */
INLINE half *key_at(const Attention *a, const Sequence *sequence, int key_head, int token) {
    size_t head = (size_t)a->layer * a->key_heads + key_head;
    return sequence->pages[token / PAGE_TOKENS] +
           (2 * head * PAGE_TOKENS + token % PAGE_TOKENS) * a->head_size;
}

void attend(const Attention *attention);
