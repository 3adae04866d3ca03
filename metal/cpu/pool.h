/* A thread pool for short parallel loops. */
#pragma once

#define MAX_THREADS 64

/* `thread` is below pool_size(), and is not shared by two tasks of a loop that run at once. */
typedef void Task(const void *job, int index, int thread);

int pool_size(void);

/* Runs tasks 0 to count - 1, on the calling thread too, and returns when all are done. A loop inside a task
 * stays on that task's thread. */
void pool_run(Task *task, const void *job, int count);
