/* Fused attention with grouped queries: the scores are never held whole. */
#pragma once

#include <stdbool.h>

#include "simd.h"

typedef struct {
    const float *queries;      /* [rows][heads][head_size] */
    const half *keys, *values; /* [key_heads][capacity][head_size], with past + rows tokens in use */
    float *out;                /* like the queries, and may be the same memory */
    int rows, past, capacity;
    int heads, key_heads, head_size;
    bool causal;
} Attention;

void attend(const Attention *attention);
