/* Divides attention into tasks. */
#include "attention.h"

#include "pool.h"

#define MIN_SPLIT_TOKENS 256

INLINE bool has_few_rows(const Sequence *sequence) {
    return sequence->rows <= FEW_QUERY_ROWS;
}

/* With few rows, each task takes queries of one row, divided as evenly as possible. */
INLINE int tasks_per_row(const Attention *a) {
    return divide_up(group_of(a), MAX_QUERIES);
}

INLINE int tasks_per_key_head(const Attention *a, const Sequence *sequence) {
    return has_few_rows(sequence) ? sequence->rows * tasks_per_row(a) * a->splits
                                  : divide_up(sequence->rows * group_of(a), TILE_QUERIES);
}

static void run_attention_task(const void *job, int index, int thread) {
    (void)thread;
    const Attention *a = job;
    AttentionTask task = {.sequence = a->sequences};
    for (; index >= a->key_heads * tasks_per_key_head(a, task.sequence); task.sequence++) {
        index -= a->key_heads * tasks_per_key_head(a, task.sequence);
        task.first_row += task.sequence->rows;
    }
    int tasks = tasks_per_key_head(a, task.sequence), task_index = index % tasks, group = group_of(a);
    task.key_head = index / tasks;
    if (has_few_rows(task.sequence)) {
        task.split = task_index % a->splits;
        task.first = task_index / a->splits * group / tasks_per_row(a);
        task.count = (task_index / a->splits + 1) * group / tasks_per_row(a) - task.first;
        attend_few(a, &task);
    } else {
        task.first = task_index * TILE_QUERIES;
        task.count = min_int(TILE_QUERIES, task.sequence->rows * group - task.first);
        attend_tile(a, &task);
    }
}

int choose_splits(const Sequence *sequences, int count) {
    int splits = pool_size();
    for (int i = 0; i < count; i++)
        splits = has_few_rows(sequences + i) ? min_int(splits, sequences[i].past / MIN_SPLIT_TOKENS) : 1;
    return max_int(splits, 1);
}

void attend(const Attention *a) {
    int tasks = 0, rows = 0;
    for (int i = 0; i < a->count; i++) {
        tasks += a->key_heads * tasks_per_key_head(a, a->sequences + i);
        rows += a->sequences[i].rows;
    }
    pool_run(run_attention_task, a, tasks);
    if (a->splits > 1)
        merge_splits(a, rows);
}
