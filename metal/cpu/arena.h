/* The scratch memory of one call, allocated piece by piece and freed together. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#define ARENA_ALIGNMENT 64

typedef struct {
    void *last;  /* Each piece begins with the address of the one before. */
    bool failed; /* Check this once, after the last arena_take. */
} Arena;

static inline void *arena_take(Arena *arena, size_t count, size_t item_size) {
    void *piece = NULL;
    if (posix_memalign(&piece, ARENA_ALIGNMENT, ARENA_ALIGNMENT + count * item_size) != 0) {
        arena->failed = true;
        return NULL;
    }
    *(void **)piece = arena->last;
    arena->last = piece;
    return (char *)piece + ARENA_ALIGNMENT;
}

/* Returns the call's status. */
static inline int arena_close(Arena *arena) {
    for (void *piece; (piece = arena->last); free(piece))
        arena->last = *(void **)piece;
    return arena->failed ? -1 : 0;
}
