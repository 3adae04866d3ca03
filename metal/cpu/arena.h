/* The scratch memory of one call, allocated piece by piece and freed together. Each piece is an
 * allocation of its own, so AddressSanitizer sees an overrun of any. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#if __has_include(<sanitizer/asan_interface.h>) /* Its macros do nothing in an ordinary build. */
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

#define ARENA_ALIGNMENT 64

typedef struct {
    void *last;  /* Each piece begins with the address of the one before. */
    bool failed; /* Check this once, after the last arena_alloc. */
} Arena;

static inline void *arena_alloc(Arena *arena, size_t count, size_t item_size) {
    void *piece = NULL;
    if (posix_memalign(&piece, ARENA_ALIGNMENT, ARENA_ALIGNMENT + count * item_size) != 0) {
        arena->failed = true;
        return NULL;
    }
    *(void **)piece = arena->last;
    ASAN_POISON_MEMORY_REGION(piece, ARENA_ALIGNMENT);
    arena->last = piece;
    return (char *)piece + ARENA_ALIGNMENT;
}

/* Frees every piece. Returns -1 if an allocation or the call failed, and otherwise 0. */
static inline int arena_free(Arena *arena) {
    for (void *piece; (piece = arena->last); free(piece)) {
        ASAN_UNPOISON_MEMORY_REGION(piece, ARENA_ALIGNMENT);
        arena->last = *(void **)piece;
    }
    return arena->failed ? -1 : 0;
}
