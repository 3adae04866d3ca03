/* A token is hundreds of loops of some microseconds each, so workers poll briefly between loops before
 * they sleep. Workers claim tasks, and are not assigned them, so a loop never waits for a worker that is
 * asleep, or that was descheduled before it took a task. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "kernels.h"
#include "simd.h"

#define POLL_NS 200000

/* Written only between loops, and read by a worker only after it has claimed a task. */
static struct {
    Task *task;
    const void *job;
    int count;
} loop;

static _Alignas(64) atomic_int unclaimed;
static _Alignas(64) atomic_int unfinished;
static _Alignas(64) atomic_int num_sleeping;
static atomic_int size = 1;

static pthread_mutex_t loop_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

static _Thread_local bool is_in_task;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void run_tasks(int thread) {
    int left = unclaimed, done = 0;
    is_in_task = true;
    while (left > 0) {
        if (atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {
            loop.task(loop.job, loop.count - left, thread);
            done++;
            left = unclaimed;
        }
    }
    is_in_task = false;
    if (done)
        unfinished -= done;
}

static bool poll_for_tasks(void) {
    for (int64_t start = now_ns(); now_ns() - start < POLL_NS; sched_yield()) {
        for (int spin = 0; spin < 256; spin++, relax())
            if (unclaimed > 0)
                return true;
    }
    return false;
}

/* A worker counts itself as sleeping before it looks for tasks, and tasks are posted before that count is
 * read, so no wake-up is lost. */
static void sleep_until_tasks(void) {
    pthread_mutex_lock(&sleep_lock);
    num_sleeping++;
    if (unclaimed == 0)
        pthread_cond_wait(&wake_up, &sleep_lock);
    num_sleeping--;
    pthread_mutex_unlock(&sleep_lock);
}

static void *work(void *thread) {
    for (;;) {
        run_tasks((int)(intptr_t)thread);
        if (!poll_for_tasks())
            sleep_until_tasks();
    }
    return NULL;
}

int gp_start_threads(int count) {
    sigset_t all, before; /* Workers inherit this mask, which leaves signals to Python's threads. */
    sigfillset(&all);
    pthread_mutex_lock(&loop_lock);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t worker; size < count && size < MAX_THREADS; size++) {
        if (pthread_create(&worker, NULL, work, (void *)(intptr_t)size) != 0)
            break;
        pthread_setname_np(worker, "kernels");
        pthread_detach(worker);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_mutex_unlock(&loop_lock);
    return size;
}

int pool_size(void) {
    return size;
}

void pool_run(Task *task, const void *job, int count) {
    if (count == 1 || is_in_task) {
        for (int index = 0; index < count; index++)
            task(job, index, 0);
        return;
    }
    pthread_mutex_lock(&loop_lock);
    loop.task = task;
    loop.job = job;
    loop.count = count;
    unfinished = count;
    unclaimed = count;
    if (num_sleeping > 0) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake_up);
        pthread_mutex_unlock(&sleep_lock);
    }
    run_tasks(0);
    for (unsigned spin = 1; unfinished > 0; spin++, relax())
        if (spin % 1024 == 0)
            sched_yield(); /* The last task's thread may be waiting for this very core. */
    pthread_mutex_unlock(&loop_lock);
}
