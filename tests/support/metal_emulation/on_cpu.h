// Metal's execution model on one CPU thread. Each GPU thread is a fiber that runs until it meets the others,
// at a barrier or a simdgroup operation. Threadgroups run one after another.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#include <vector>

#define FUNCTION static inline
#define METHOD
#define threadgroup static
typedef _Float16 half;
#include "types.h"

struct Fiber {
    ucontext_t context;
    int meetings[2]; // How many it has come to: of its simdgroup, and of its threadgroup.
    float offered[2];
    bool is_done;
};

static std::vector<Fiber> fibers;
static ucontext_t scheduler;
static uint current;
static uint3 group_position, group_count;
static bool has_progress;

static void meet(int scope) {
    int count = ++fibers[current].meetings[scope];
    has_progress = true;
    for (uint other = scope ? 0 : current / 32 * 32, end = scope ? fibers.size() : other + 32; other < end;
         other++)
        while (fibers[other].meetings[scope] < count)
            swapcontext(&fibers[current].context, &scheduler);
}

// No lane can be two meetings ahead of another, so two slots are enough.
static int offer(float x) {
    int slot = fibers[current].meetings[0] % 2;
    fibers[current].offered[slot] = x;
    meet(0);
    return slot;
}

FUNCTION float simd_shuffle(float x, ushort lane) {
    int slot = offer(x);
    return fibers.at(lane < 32 ? current / 32 * 32 + lane : -1).offered[slot];
}

FUNCTION float simd_sum(float x) {
    float sum = 0;
    for (int slot = offer(x), lane = 0; lane < 32; lane++)
        sum += fibers[current / 32 * 32 + lane].offered[slot];
    return sum;
}

FUNCTION float simd_max(float x) {
    for (int slot = offer(x), lane = 0; lane < 32; lane++)
        x = max(x, fibers[current / 32 * 32 + lane].offered[slot]);
    return x;
}

FUNCTION void simdgroup_barrier(mem_flags) {
    meet(0);
}

FUNCTION void threadgroup_barrier(mem_flags) {
    meet(1);
}

namespace fast {
FUNCTION float exp2(float x) {
    return exp2f(x);
}
} // namespace fast

#define thread_index_in_threadgroup current
#define thread_index_in_simdgroup (current % 32)
#define simdgroup_index_in_threadgroup (current / 32)
#define threadgroup_position_in_grid group_position
#define threadgroups_per_grid group_count

static void **buffers;
static void body();

static void run_fiber() {
    body();
    fibers[current].is_done = has_progress = true;
}

// Returns false if the threads wait for each other in vain.
static bool run_group(std::vector<char> &stacks, size_t stack_size, bool backwards) {
    for (uint i = 0; i < fibers.size(); i++) {
        fibers[i] = Fiber{};
        getcontext(&fibers[i].context);
        fibers[i].context.uc_stack = {&stacks[i * stack_size], 0, stack_size};
        fibers[i].context.uc_link = &scheduler;
        makecontext(&fibers[i].context, run_fiber, 0);
    }
    for (bool is_busy = true; is_busy;) {
        is_busy = has_progress = false;
        for (uint i = 0; i < fibers.size(); i++) {
            current = backwards ? fibers.size() - 1 - i : i;
            if (!fibers[current].is_done) {
                is_busy = true;
                swapcontext(&scheduler, &fibers[current].context);
            }
        }
        if (is_busy && !has_progress)
            return false;
    }
    return true;
}

// Every other group runs its threads backwards, which shows a missing barrier whichever way it is needed.
extern "C" int launch(void **arguments, uint x, uint y, uint z, uint threads, void *) {
    const size_t stack_size = 1 << 16;
    std::vector<char> stacks(threads * stack_size);
    buffers = arguments;
    fibers.resize(threads);
    group_count = {x, y, z};
    for (uint group = 0; group < x * y * z; group++) {
        group_position = {group % x, group / x % y, group / x / y};
        if (!run_group(stacks, stack_size, group % 2))
            return 1;
    }
    return 0;
}
