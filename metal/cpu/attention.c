/* Divides attention into tasks. */
#include "attention.h"

#include "pool.h"

#define LEAST_SPLIT_TOKENS 256

INLINE bool has_few_rows(const Sequence *sequence) {
    return sequence->rows <= FEW_QUERY_ROWS;
}

/* With few rows, a task keeps to one row, and the tasks of a row are as even as may be. */
INLINE int tasks_per_row(const Attention *a) {
    return divide_up(group_of(a), MOST_QUERIES);
}

INLINE int tasks_per_key_head(const Attention *a, const Sequence *sequence) {
    return has_few_rows(sequence) ? sequence->rows * tasks_per_row(a) * a->splits
                                  : divide_up(sequence->rows * group_of(a), TILE_QUERIES);
}

static void attend_share(const void *job, int index, int thread) {
    (void)thread;
    const Attention *a = job;
    Share share = {.sequence = a->sequences};
    for (; index >= a->key_heads * tasks_per_key_head(a, share.sequence); share.sequence++) {
        index -= a->key_heads * tasks_per_key_head(a, share.sequence);
        share.first_row += share.sequence->rows;
    }
    int tasks = tasks_per_key_head(a, share.sequence), task = index % tasks, group = group_of(a);
    share.key_head = index / tasks;
    if (has_few_rows(share.sequence)) {
        share.split = task % a->splits;
        share.first = task / a->splits * group / tasks_per_row(a);
        share.count = (task / a->splits + 1) * group / tasks_per_row(a) - share.first;
        attend_few(a, &share);
    } else {
        share.first = task * TILE_QUERIES;
        share.count = min_int(TILE_QUERIES, share.sequence->rows * group - share.first);
        attend_tile(a, &share);
    }
}

int choose_splits(const Sequence *sequences, int count) {
    int splits = pool_size();
    for (int i = 0; i < count; i++)
        splits = has_few_rows(sequences + i) ? min_int(splits, sequences[i].past / LEAST_SPLIT_TOKENS) : 1;
    return max_int(splits, 1);
}

void attend(const Attention *a) {
    int tasks = 0, rows = 0;
    for (int i = 0; i < a->count; i++) {
        tasks += a->key_heads * tasks_per_key_head(a, a->sequences + i);
        rows += a->sequences[i].rows;
    }
    pool_run(attend_share, a, tasks);
    if (a->splits > 1)
        merge_splits(a, rows);
}
