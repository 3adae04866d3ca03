/* Elementary functions on vectors. */
#pragma once

#include "simd.h"

#define LOG2_E 1.44269504f
#define MAX_HALF 65504

INLINE int min_int(int a, int b) {
    return a < b ? a : b;
}

INLINE int max_int(int a, int b) {
    return a > b ? a : b;
}

INLINE int divide_up(int a, int b) {
    return (a + b - 1) / b;
}

INLINE Floats clamp(Floats v, float limit) {
    return -maximum(-maximum(v, splat(-limit)), splat(-limit));
}

INLINE float max_lane(Floats v) {
    float largest = v[0];
    for (int i = 1; i < LANES; i++)
        largest = v[i] > largest ? v[i] : largest;
    return largest;
}

/* Stores x * factor as 16-bit integers, and returns their sum. */
INLINE float round_to_shorts(int16_t *codes, const float *x, float factor, int count) {
    Ints sums = {0};
    for (int i = 0; i < count; i += LANES) {
        Ints rounded = round_to_ints(load(x + i) * factor);
        Shorts narrow = __builtin_convertvector(rounded, Shorts);
        memcpy(codes + i, &narrow, sizeof narrow);
        sums = add_wrapping(sums, rounded);
    }
    return sum_lanes(to_floats(sums));
}

/* 2^x for x up to 127, to a few parts in a million. The floor keeps later products clear of
 * subnormal numbers, which some CPUs handle very slowly. */
INLINE Floats power_of_two(Floats x) {
    x = maximum(x, splat(-64));
    Ints whole = round_to_ints(x);
    Floats t = (x - to_floats(whole)) * (1 / LOG2_E);
    Floats series = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120)))));
    return series * (Floats)((whole + 127) << 23);
}

INLINE Floats sigmoid(Floats x) {
    return 1 / (1 + power_of_two(clamp(x * -LOG2_E, 64)));
}

INLINE Floats silu(Floats x) {
    return x * sigmoid(x);
}

/* The tanh form, by way of (1 + tanh u) / 2 = sigmoid(2u). The first constant is 2 sqrt(2 / pi). */
INLINE Floats gelu(Floats x) {
    return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
}
