/* Fused attention with grouped queries, over paged keys and values: the scores are never held whole.
 *
 * Both kernels read the keys a page at a time and keep a running softmax: when the highest score so far
 * rises, what was summed before fades by the difference. Scores are in powers of two. */
#pragma once

#include <stdbool.h>

#include "maths.h"
#include "packed.h"

#define FEW_QUERY_ROWS 4
#define HIDDEN (-1e30f)

typedef struct {
    float *queries;            /* [all the rows][heads][head_size]; the result takes their place */
    const Sequence *sequences; /* Their pages already hold the new rows. */
    int count;
    const Codec *codec;  /* for their packed pages */
    size_t packed_start; /* where this layer lies in those, in bytes */
    int layer;           /* within a page */
    int heads, key_heads, head_size;
    bool causal;
    int splits;      /* More than 1 only if every sequence has few rows. */
    float *partials; /* [all the rows][heads][splits][head_size + 2]: a sum, its peak and its total */
} Attention;

/* A task: some of the queries of one sequence that share a key head. They are counted row by row. */
typedef struct {
    const Sequence *sequence;
    int first_row; /* of the sequence, among all the rows */
    int key_head, first, count, split;
} Share;

/* Keys that are read together, with their values. Either `keys` is set, or `block`. */
typedef struct {
    const half *keys, *values;
    Block block;
    int first, count; /* in tokens */
    int hidden;       /* The first of a packed first page are read from the sinks instead. */
} Stretch;

INLINE int group_of(const Attention *a) {
    return a->heads / a->key_heads;
}

INLINE int row_of(const Attention *a, const Share *share, int q) {
    return (share->first + q) / group_of(a);
}

/* Among all the rows' heads. */
INLINE size_t head_of(const Attention *a, const Share *share, int q) {
    size_t row = share->first_row + row_of(a, share, q);
    return row * a->heads + share->key_head * group_of(a) + (share->first + q) % group_of(a);
}

INLINE int keys_seen_by(const Attention *a, const Share *share, int q) {
    return share->sequence->past + (a->causal ? row_of(a, share, q) + 1 : share->sequence->rows);
}

/* In a page that is not packed. Its value lies PAGE_TOKENS * head_size further on. */
INLINE half *key_at(const Attention *a, const Sequence *sequence, int key_head, int token) {
    size_t head = (size_t)a->layer * a->key_heads + key_head;
    half *page = sequence->pages[token / PAGE_TOKENS];
    return page + (2 * head * PAGE_TOKENS + token % PAGE_TOKENS) * a->head_size;
}

/* The sinks count as page -1, which a sequence has once it has packed any page. */
INLINE int first_page(const Sequence *sequence) {
    return sequence->packed ? -1 : 0;
}

INLINE Stretch stretch_of(const Attention *a, const Share *share, int page, int end) {
    const Sequence *sequence = share->sequence;
    size_t head = (size_t)a->layer * a->key_heads + share->key_head, size = a->head_size;
    Stretch stretch = {.first = page * PAGE_TOKENS, .count = min_int(PAGE_TOKENS, end - page * PAGE_TOKENS)};
    if (page < 0) {
        const half *keys = sequence->sinks + head * 2 * SINK_TOKENS * size;
        return (Stretch){keys, keys + SINK_TOKENS * size, .count = SINK_TOKENS};
    }
    if (page < sequence->packed) {
        stretch.block = block_at(a->codec, (char *)sequence->pages[page] + a->packed_start, share->key_head);
        stretch.hidden = page ? 0 : SINK_TOKENS;
    } else {
        stretch.keys = key_at(a, sequence, share->key_head, stretch.first);
        stretch.values = stretch.keys + PAGE_TOKENS * size;
    }
    return stretch;
}

/* How many threads should share each key head, for these sequences. */
int choose_splits(const Sequence *sequences, int count);

void attend(const Attention *attention);

/* The two kinds of task, and the most queries that each takes. */
#define TILE_VECTORS (LANES == 16 ? 4 : 3)
#define TILE_QUERIES (TILE_VECTORS * LANES)
void attend_tile(const Attention *a, const Share *share);
void attend_few(const Attention *a, const Share *share);
void merge_splits(const Attention *a, int rows);
