/* The scratch memory of one call, allocated piece by piece and freed together. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#define ARENA_PIECES 24

typedef struct {
    void *pieces[ARENA_PIECES];
    int count;
    bool failed; /* Check this once, after the last arena_take. */
} Arena;

static inline void *arena_take(Arena *arena, size_t count, size_t item_size) {
    void *piece = NULL;
    if (arena->count == ARENA_PIECES || posix_memalign(&piece, 64, count * item_size) != 0) {
        arena->failed = true;
        return NULL;
    }
    return arena->pieces[arena->count++] = piece;
}

/* Returns the call's status. */
static inline int arena_close(Arena *arena) {
    while (arena->count > 0)
        free(arena->pieces[--arena->count]);
    return arena->failed ? -1 : 0;
}
