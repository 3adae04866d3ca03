/* Experts are small, so a thread takes a whole one, and threads meet once a layer and not once a matrix.
 *
 * They are run in the order in which they arrive from the disk. Each route's result has its own place, and
 * those are summed in a fixed order, so the numbers never depend on what was cached. */
#include "experts.h"

#include <math.h>

#include "pool.h"

#define BENCH_ROWS 192

typedef struct {
    const Mixing *mixing;
    const float *x;
    const Norm *norm;
    float *results;
} Job;

static Mixing allocate_routes(Arena *arena, const Experts *experts, int rows) {
    int width = experts->first.up.inputs, hidden = experts->first.up.outputs;
    size_t bench_rows = min_int(rows, BENCH_ROWS);
    Mixing mixing = {
        .experts = experts,
        .rows = rows,
        .starts = arena_take(arena, experts->count + 2, sizeof(int)),
        .routes = arena_take(arena, (size_t)rows * experts->active, sizeof(int)),
        .arrivals = arena_take(arena, experts->count, sizeof(Arrival)),
        .benches = arena_take(arena, pool_size(), sizeof(Bench)),
    };
    for (int thread = 0; thread < pool_size() && !arena->failed; thread++)
        mixing.benches[thread] = (Bench){operand_allocate(arena, bench_rows, max_int(width, hidden)),
                                         arena_take(arena, bench_rows * width, sizeof(float)),
                                         arena_take(arena, bench_rows * hidden, sizeof(float))};
    return mixing;
}

Mixing mixing_allocate(Arena *arena, const Experts *experts, int rows) {
    Mixing mixing = allocate_routes(arena, experts, rows);
    size_t routes = (size_t)rows * experts->active;
    mixing.picks = arena_take(arena, routes, sizeof(int));
    mixing.guesses = arena_take(arena, routes, sizeof(int));
    mixing.scores = arena_take(arena, (size_t)rows * experts->count, sizeof(float));
    mixing.shares = arena_take(arena, routes, sizeof(float));
    mixing.results = arena_take(arena, routes * experts->first.up.inputs, sizeof(float));
    return mixing;
}

static Matrix in_slot(Matrix matrix, size_t slot) {
    size_t weights = slot * matrix.outputs * matrix.inputs;
    matrix.codes += weights * matrix.bits / 8;
    matrix.scales += weights / matrix.group * number_bytes(&matrix);
    matrix.offsets += weights / matrix.group * number_bytes(&matrix);
    return matrix;
}

static void run_expert(const void *job, int index, int thread) {
    const Job *j = job;
    const Mixing *m = j->mixing;
    const Mlp *first = &m->experts->first;
    Arrival arrival = m->arrivals[index];
    Mlp mlp = {in_slot(first->gate, arrival.slot), in_slot(first->up, arrival.slot),
               in_slot(first->down, arrival.slot), first->uses_gelu};
    Bench bench = m->benches[thread];
    size_t width = mlp.up.inputs, row_bytes = width * sizeof(float);
    const int *route = m->routes + m->starts[arrival.expert],
              *end = m->routes + m->starts[arrival.expert + 1];
    for (; route < end; route += bench.operand.rows) {
        bench.operand.rows = min_int(end - route, m->benches->operand.rows);
        for (int row = 0; row < bench.operand.rows; row++)
            memcpy(bench.rows + row * width, j->x + route[row] / m->experts->active * width, row_bytes);
        run_mlp(&bench.operand, &mlp, bench.rows, j->norm, bench.hidden, bench.rows, STORE);
        for (int row = 0; row < bench.operand.rows; row++)
            memcpy(j->results + route[row] * width, bench.rows + row * width, row_bytes);
    }
}

/* A counting sort. Placing an expert's routes moves its start to where the next one's belongs. */
static void group_routes(const Mixing *m, const int *picks) {
    int routes = m->rows * m->experts->active;
    memset(m->starts, 0, (m->experts->count + 2) * sizeof(int));
    for (int route = 0; route < routes; route++)
        m->starts[picks[route] + 2]++;
    for (int expert = 0; expert < m->experts->count; expert++)
        m->starts[expert + 2] += m->starts[expert + 1];
    for (int route = 0; route < routes; route++)
        m->routes[m->starts[picks[route] + 1]++] = route;
}

static bool run_experts(const Job *job, int layer, const int *picks, const int *guesses) {
    const Mixing *m = job->mixing;
    const Experts *experts = m->experts;
    int count = 0;
    group_routes(m, picks);
    if (!experts->request) {
        for (int expert = 0; expert < experts->count; expert++)
            if (m->starts[expert] < m->starts[expert + 1])
                m->arrivals[count++] = (Arrival){expert, layer * experts->count + expert};
        pool_run(run_expert, job, count);
        return true;
    }
    if (experts->request(layer, picks, guesses, m->rows) != 1)
        return false;
    while ((count = experts->collect(m->arrivals)) > 0)
        pool_run(run_expert, job, count);
    return count == 0;
}

/* The highest scores first. Whatever they are, even NaN, the picks are all different. */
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

static void route(const Mixing *m, Operand *operand, const Layer *layer, const float *x, int *picks) {
    int count = m->experts->count, active = m->experts->active;
    operand_fill(operand, x, &layer->mlp_norm, &layer->router);
    multiply(&(Product){&layer->router, operand, m->scores, STORE}, 1);
    for (size_t row = 0; row < (size_t)m->rows; row++)
        pick(picks + row * active, m->scores + row * count, count, active);
}

/* By a softmax over the scores of the row's picks. */
static void add_results(const void *job, int row, int thread) {
    (void)thread;
    const Job *j = job;
    const Mixing *m = j->mixing;
    size_t active = m->experts->active, width = m->experts->first.up.inputs, first = row * active;
    const float *scores = m->scores + (size_t)row * m->experts->count;
    float *x = j->results + row * width, total = 0;
    for (size_t route = first; route < first + active; route++)
        total += m->shares[route] = expf(scores[m->picks[route]] - scores[m->picks[first]]);
    for (size_t route = first; route < first + active; route++)
        for (size_t i = 0; i < width; i += LANES)
            store(x + i, load(x + i) + load(m->results + route * width + i) * (m->shares[route] / total));
}

bool add_mixture(const Mixing *m, Operand *operand, const Stack *stack, int index, float *x) {
    const Layer *layer = stack->layers + index;
    /* A layer changes x only a little, so the next router can already tell much of what it will want. */
    bool guesses = m->experts->request && index + 1 < stack->depth;
    if (guesses)
        route(m, operand, layer + 1, x, m->guesses);
    route(m, operand, layer, x, m->picks);
    if (!run_experts(&(Job){m, x, &layer->mlp_norm, m->results}, index, m->picks,
                     guesses ? m->guesses : NULL))
        return false;
    pool_run(add_results, &(Job){.mixing = m, .results = x}, m->rows);
    return true;
}

int gp_experts(const Experts *experts, int layer, const float *x, int rows, const int *picks,
               const int *guesses, float *y) {
    Arena arena = {0};
    Mixing mixing = allocate_routes(&arena, experts, rows);
    if (!arena.failed)
        arena.failed = !run_experts(&(Job){&mixing, x, NULL, y}, layer, picks, guesses);
    return arena_close(&arena);
}
