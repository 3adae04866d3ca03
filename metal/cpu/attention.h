/* Fused attention with grouped queries, over paged keys and values: the full score matrix is never stored.
 *
 * Both kernels read the keys a page at a time and keep a running softmax: when the highest score so far
 * rises, the earlier sums are rescaled by the difference. Scores are in powers of two. */
#pragma once

#include <stdbool.h>

#include "maths.h"
#include "packed.h"

#define FEW_QUERY_ROWS 4
#define MASKED (-1e30f)

typedef struct {
    float *queries;            /* [all the rows][heads][head_size]; overwritten with the result */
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

/* Some of the queries of one sequence that share a key head. They are counted row by row. */
typedef struct {
    const Sequence *sequence;
    int first_row; /* of the sequence, among all the rows */
    int key_head, first, count, split;
} AttentionTask;

/* The keys and values of one page. Either `keys` is set, or the packed `block`. */
typedef struct {
    const half *keys, *values;
    Block block;
    int first, count; /* in tokens */
    int masked;       /* How many keys to skip. In a packed first page, those come from the sinks instead. */
} KeyRange;

INLINE int group_of(const Attention *a) {
    return a->heads / a->key_heads;
}

INLINE int row_of(const Attention *a, const AttentionTask *task, int q) {
    return (task->first + q) / group_of(a);
}

/* The index of query q's head among the heads of all the rows. */
INLINE size_t head_of(const Attention *a, const AttentionTask *task, int q) {
    size_t row = task->first_row + row_of(a, task, q);
    return row * a->heads + task->key_head * group_of(a) + (task->first + q) % group_of(a);
}

INLINE int keys_seen_by(const Attention *a, const AttentionTask *task, int q) {
    return task->sequence->past + (a->causal ? row_of(a, task, q) + 1 : task->sequence->rows);
}

/* A token's key, in a page that is not packed. Its value lies PAGE_TOKENS * head_size further on. */
INLINE half *key_at(const Attention *a, const Sequence *sequence, int key_head, int token) {
    size_t head = (size_t)a->layer * a->key_heads + key_head;
    half *page = sequence->pages[token / PAGE_TOKENS];
    return page + (2 * head * PAGE_TOKENS + token % PAGE_TOKENS) * a->head_size;
}

/* The sinks count as page -1, which a sequence has once it has packed any page. */
INLINE int first_page(const Sequence *sequence) {
    return sequence->packed ? -1 : 0;
}

INLINE KeyRange key_range(const Attention *a, const AttentionTask *task, int page, int end) {
    const Sequence *sequence = task->sequence;
    size_t head = (size_t)a->layer * a->key_heads + task->key_head, size = a->head_size;
    KeyRange range = {.first = page * PAGE_TOKENS, .count = min_int(PAGE_TOKENS, end - page * PAGE_TOKENS)};
    if (page < 0) {
        const half *keys = sequence->sinks + head * 2 * SINK_TOKENS * size;
        return (KeyRange){keys, keys + SINK_TOKENS * size, .count = SINK_TOKENS};
    }
    if (page < sequence->packed) {
        range.block = block_at(a->codec, (char *)sequence->pages[page] + a->packed_start, task->key_head);
        range.masked = page ? 0 : SINK_TOKENS;
    } else {
        range.keys = key_at(a, sequence, task->key_head, range.first);
        range.values = range.keys + PAGE_TOKENS * size;
    }
    return range;
}

/* How many threads should share each key head, for these sequences. */
int choose_splits(const Sequence *sequences, int count);

void attend(const Attention *attention);

/* The two kinds of task, for many queries and for few. */
#define TILE_VECTORS (LANES == 16 ? 4 : 3)
#define TILE_QUERIES (TILE_VECTORS * LANES)
void attend_tile(const Attention *a, const AttentionTask *task);
void attend_few(const Attention *a, const AttentionTask *task);
void merge_splits(const Attention *a, int rows);
