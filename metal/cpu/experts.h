/* A layer's mixture of experts: each row goes through the few MLPs that its router picks. */
#pragma once

#include "linear.h"

/* Where one thread runs one expert. */
typedef struct {
    Operand operand;
    float *rows, *hidden;
} Bench;

/* A route is a row and one of its picks: row * active + rank. */
typedef struct {
    const Experts *experts;
    int rows;
    int *starts, *routes; /* Expert e has routes[starts[e]] up to routes[starts[e + 1]]. */
    Arrival *arrivals;    /* [count] */
    Bench *benches;       /* one for each thread */
    int *picks, *guesses; /* [routes] */
    float *scores;        /* [rows][count] */
    float *shares;        /* [routes] */
    float *results;       /* [routes][width] */
} Mixing;

Mixing mixing_allocate(Arena *arena, const Experts *experts, int rows);

/* Adds the mixture of layer `index` to x. Returns false if its experts could not be had. */
bool add_mixture(const Mixing *mixing, Operand *operand, const Stack *stack, int index, float *x);
