/* Experts are small, so a thread takes a whole one, and threads synchronize once a layer, not per matrix.
 *
 * They are run in the order in which they arrive from the disk. Each route's result has its own place, and
 * those are summed in a fixed order, so the numbers never depend on what was cached. */
#include "experts.h"

#include <math.h>

#include "pool.h"

#define SCRATCH_ROWS 192

typedef struct {
    const MoeState *moe;
    const float *x;
    const Norm *norm;
    float *results;
} Job;

static MoeState allocate_routes(Arena *arena, const Experts *experts, int rows) {
    int width = experts->first.up.inputs, hidden = experts->first.up.outputs;
    size_t scratch_rows = min_int(rows, SCRATCH_ROWS);
    MoeState moe = {
        .experts = experts,
        .rows = rows,
        .starts = arena_alloc(arena, experts->count + 2, sizeof(int)),
        .routes = arena_alloc(arena, (size_t)rows * experts->active, sizeof(int)),
        .ready = arena_alloc(arena, experts->count, sizeof(ReadyExpert)),
        .scratch = arena_alloc(arena, pool_size(), sizeof(ThreadScratch)),
    };
    for (int thread = 0; thread < pool_size() && !arena->failed; thread++)
        moe.scratch[thread] = (ThreadScratch){operand_allocate(arena, scratch_rows, max_int(width, hidden)),
                                              arena_alloc(arena, scratch_rows * width, sizeof(float)),
                                              arena_alloc(arena, scratch_rows * hidden, sizeof(float))};
    return moe;
}

MoeState moe_allocate(Arena *arena, const Experts *experts, int rows) {
    MoeState moe = allocate_routes(arena, experts, rows);
    size_t routes = (size_t)rows * experts->active;
    moe.picks = arena_alloc(arena, routes, sizeof(int));
    moe.predictions = arena_alloc(arena, routes, sizeof(int));
    moe.scores = arena_alloc(arena, (size_t)rows * experts->count, sizeof(float));
    moe.weights = arena_alloc(arena, routes, sizeof(float));
    moe.results = arena_alloc(arena, routes * experts->first.up.inputs, sizeof(float));
    return moe;
}

static Matrix in_slot(Matrix matrix, size_t slot) {
    size_t weights = slot * matrix.outputs * matrix.inputs;
    matrix.codes += weights * matrix.bits / 8;
    matrix.scales += weights / matrix.group * scale_bytes(&matrix);
    matrix.offsets += weights / matrix.group * scale_bytes(&matrix);
    return matrix;
}

static void run_expert(const void *job, int index, int thread) {
    const Job *j = job;
    const MoeState *m = j->moe;
    const Mlp *first = &m->experts->first;
    ReadyExpert next = m->ready[index];
    Mlp mlp = {in_slot(first->gate, next.slot), in_slot(first->up, next.slot),
               in_slot(first->down, next.slot), first->uses_gelu};
    ThreadScratch own = m->scratch[thread];
    size_t width = mlp.up.inputs, row_bytes = width * sizeof(float);
    const int *route = m->routes + m->starts[next.expert], *end = m->routes + m->starts[next.expert + 1];
    for (; route < end; route += own.operand.rows) {
        own.operand.rows = min_int(end - route, m->scratch->operand.rows);
        for (int row = 0; row < own.operand.rows; row++)
            memcpy(own.rows + row * width, j->x + route[row] / m->experts->active * width, row_bytes);
        run_mlp(&own.operand, &mlp, own.rows, j->norm, own.hidden, own.rows, STORE);
        for (int row = 0; row < own.operand.rows; row++)
            memcpy(j->results + route[row] * width, own.rows + row * width, row_bytes);
    }
}

/* A counting sort. Placing an expert's routes moves its start to where the next one's belongs. */
static void group_routes(const MoeState *m, const int *picks) {
    int routes = m->rows * m->experts->active;
    memset(m->starts, 0, (m->experts->count + 2) * sizeof(int));
    for (int route = 0; route < routes; route++)
        m->starts[picks[route] + 2]++;
    for (int expert = 0; expert < m->experts->count; expert++)
        m->starts[expert + 2] += m->starts[expert + 1];
    for (int route = 0; route < routes; route++)
        m->routes[m->starts[picks[route] + 1]++] = route;
}

static bool run_experts(const Job *job, int layer, const int *picks, const int *predictions) {
    const MoeState *m = job->moe;
    const Experts *experts = m->experts;
    int count = 0;
    group_routes(m, picks);
    if (!experts->request) {
        for (int expert = 0; expert < experts->count; expert++)
            if (m->starts[expert] < m->starts[expert + 1])
                m->ready[count++] = (ReadyExpert){expert, layer * experts->count + expert};
        pool_run(run_expert, job, count);
        return true;
    }
    if (experts->request(layer, picks, predictions, m->rows) != 1)
        return false;
    while ((count = experts->collect(m->ready)) > 0)
        pool_run(run_expert, job, count);
    return count == 0;
}

/* Picks the experts with the highest scores, in order. The picks all differ, even if scores are NaN. */
static void pick(int *picks, const float *scores, int count, int active) {
    for (int expert = 0; expert < count; expert++) {
        int place = min_int(expert, active);
        for (; place > 0 && scores[expert] > scores[picks[place - 1]]; place--)
            if (place < active)
                picks[place] = picks[place - 1];
        if (place < active)
            picks[place] = expert;
    }
}

static void route(const MoeState *m, Operand *operand, const Layer *layer, const float *x, int *picks) {
    int count = m->experts->count, active = m->experts->active;
    operand_fill(operand, x, &layer->mlp_norm, &layer->router);
    multiply(&(Product){&layer->router, operand, m->scores, STORE}, 1);
    for (size_t row = 0; row < (size_t)m->rows; row++)
        pick(picks + row * active, m->scores + row * count, count, active);
}

/* Adds a row's results to x, weighted by a softmax over the scores of its picks. */
static void add_results(const void *job, int row, int thread) {
    (void)thread;
    const Job *j = job;
    const MoeState *m = j->moe;
    size_t active = m->experts->active, width = m->experts->first.up.inputs, first = row * active;
    const float *scores = m->scores + (size_t)row * m->experts->count;
    float *x = j->results + row * width, total = 0;
    for (size_t route = first; route < first + active; route++)
        total += m->weights[route] = expf(scores[m->picks[route]] - scores[m->picks[first]]);
    for (size_t route = first; route < first + active; route++)
        for (size_t i = 0; i < width; i += LANES)
            store(x + i, load(x + i) + load(m->results + route * width + i) * (m->weights[route] / total));
}

bool add_moe(const MoeState *m, Operand *operand, const Stack *stack, int index, float *x) {
    const Layer *layer = stack->layers + index;
    /* A layer changes x only a little, so the next router can already predict most of its picks. */
    bool predictions = m->experts->request && index + 1 < stack->depth;
    if (predictions)
        route(m, operand, layer + 1, x, m->predictions);
    route(m, operand, layer, x, m->picks);
    if (!run_experts(&(Job){m, x, &layer->mlp_norm, m->results}, index, m->picks,
                     predictions ? m->predictions : NULL))
        return false;
    pool_run(add_results, &(Job){.moe = m, .results = x}, m->rows);
    return true;
}

int gp_experts(const Experts *experts, int layer, const float *x, int rows, const int *picks,
               const int *predictions, float *y) {
    Arena arena = {0};
    MoeState moe = allocate_routes(&arena, experts, rows);
    if (!arena.failed)
        arena.failed = !run_experts(&(Job){&moe, x, NULL, y}, layer, picks, predictions);
    return arena_free(&arena);
}
