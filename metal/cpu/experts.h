/* A layer's mixture of experts: each row goes through the few MLPs that its router picks. */
#pragma once

#include "linear.h"

/* The memory in which one thread runs one expert. */
typedef struct {
    Operand operand;
    float *rows, *hidden;
} ThreadScratch;

/* A route is a row and one of its picks: row * active + rank. */
typedef struct {
    const Experts *experts;
    int rows;
    int *starts, *routes;     /* Expert e has routes[starts[e]] up to routes[starts[e + 1]]. */
    ReadyExpert *ready;       /* [count] */
    ThreadScratch *scratch;   /* one for each thread */
    int *picks, *predictions; /* [routes] */
    float *scores;            /* [rows][count] */
    float *weights;           /* [routes] */
    float *results;           /* [routes][width] */
} MoeState;

MoeState moe_allocate(Arena *arena, const Experts *experts, int rows);

/* Adds the output of the experts of layer `index` to x. Returns false if its experts could not be loaded. */
bool add_moe(const MoeState *moe, Operand *operand, const Stack *stack, int index, float *x);
