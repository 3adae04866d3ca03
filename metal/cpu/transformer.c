/* Runs a whole stack of layers in one call, so that nothing but kernels lies between its matrices. */
#include <math.h>

#include "attention.h"
#include "linear.h"
#include "pool.h"

#define ROWS_PER_TASK 16
#define LARGEST_HALF 65504

typedef struct {
    Operand operand;
    float *queries, *keys, *values, *hidden; /* Each [rows][the outputs of its matrix]. */
    float *turns;                            /* [rows][head_size]: cosines, then sines; or NULL */
    half *cached_keys, *cached_values;       /* This layer's. */
    Attention attention;
} Pass;

static void compute_turns(float *turns, const Stack *stack, int past, int rows) {
    int pairs = stack->head_size / 2;
    for (int i = 0; i < pairs; i++) {
        double frequency = pow(stack->rope_base, -(double)i / pairs);
        for (int row = 0; row < rows; row++) {
            turns[row * 2 * pairs + i] = cos((past + row) * frequency);
            turns[row * 2 * pairs + pairs + i] = sin((past + row) * frequency);
        }
    }
}

/* Rotary positions, which pair each number in the first half of a head with its like in the second. */
static void rotate(float *restrict x, const float *restrict turns, int heads, int size) {
    int pairs = size / 2;
    for (int head = 0; head < heads; head++, x += size) {
        for (int i = 0; i < pairs; i++) {
            float a = x[i], b = x[pairs + i], cosine = turns[i], sine = turns[pairs + i];
            x[i] = a * cosine - b * sine;
            x[pairs + i] = a * sine + b * cosine;
        }
    }
}

static void remember(half *cache, const float *x, const Attention *a, int row) {
    for (int head = 0; head < a->key_heads; head++, x += a->head_size) {
        half *slot = cache + ((size_t)head * a->capacity + a->past + row) * a->head_size;
        for (int d = 0; d < a->head_size; d += LANES)
            store_halves(slot + d, clamp(load(x + d), LARGEST_HALF));
    }
}

static void rotate_and_remember(const void *job, int index, int thread) {
    (void)thread;
    const Pass *pass = job;
    const Attention *a = &pass->attention;
    for (int row = index * ROWS_PER_TASK; row < min_int((index + 1) * ROWS_PER_TASK, a->rows); row++) {
        size_t start = (size_t)row * a->head_size;
        if (pass->turns) {
            rotate(pass->queries + start * a->heads, pass->turns + start, a->heads, a->head_size);
            rotate(pass->keys + start * a->key_heads, pass->turns + start, a->key_heads, a->head_size);
        }
        remember(pass->cached_keys, pass->keys + start * a->key_heads, a, row);
        remember(pass->cached_values, pass->values + start * a->key_heads, a, row);
    }
}

static void add_attention(Pass *pass, const Layer *layer, float *x) {
    operand_fill(&pass->operand, x, &layer->attention_norm, &layer->query);
    multiply(&layer->query, &pass->operand, pass->queries, STORE);
    multiply(&layer->key, &pass->operand, pass->keys, STORE);
    multiply(&layer->value, &pass->operand, pass->values, STORE);
    pool_run(rotate_and_remember, pass, divide_up(pass->attention.rows, ROWS_PER_TASK));
    pass->attention.keys = pass->cached_keys;
    pass->attention.values = pass->cached_values;
    attend(&pass->attention);
    operand_fill(&pass->operand, pass->attention.out, NULL, &layer->output);
    multiply(&layer->output, &pass->operand, x, ADD);
}

static void add_mlp(Pass *pass, const Layer *layer, float *x) {
    operand_fill(&pass->operand, x, &layer->mlp_norm, &layer->up);
    if (layer->gate.codes)
        multiply(&layer->gate, &pass->operand, pass->hidden, STORE);
    multiply(&layer->up, &pass->operand, pass->hidden, layer->gate.codes ? GATE : STORE_GELU);
    operand_fill(&pass->operand, pass->hidden, NULL, &layer->down);
    multiply(&layer->down, &pass->operand, x, ADD);
}

static Pass allocate_pass(Arena *arena, const Stack *stack, const Cache *cache, int rows) {
    const Layer *layer = stack->layers;
    int most_inputs = max_int(layer->query.inputs, max_int(layer->output.inputs, layer->down.inputs));
    size_t key_count = (size_t)rows * layer->key.outputs;
    Pass pass = {
        .operand = operand_allocate(arena, rows, most_inputs),
        .queries = arena_take(arena, (size_t)rows * layer->query.outputs, sizeof(float)),
        .keys = arena_take(arena, key_count, sizeof(float)),
        .values = arena_take(arena, key_count, sizeof(float)),
        .hidden = arena_take(arena, (size_t)rows * layer->up.outputs, sizeof(float)),
        .turns = stack->rope_base ? arena_take(arena, (size_t)rows * stack->head_size, sizeof(float)) : NULL,
        /* With no cache, the layers take turns with one. */
        .cached_keys = cache ? cache->keys : arena_take(arena, key_count, sizeof(half)),
        .cached_values = cache ? cache->values : arena_take(arena, key_count, sizeof(half)),
    };
    pass.attention = (Attention){
        .queries = pass.queries,
        .out = pass.queries,
        .rows = rows,
        .past = cache ? cache->length : 0,
        .capacity = cache ? cache->capacity : rows,
        .heads = layer->query.outputs / stack->head_size,
        .key_heads = layer->key.outputs / stack->head_size,
        .head_size = stack->head_size,
        .causal = cache != NULL,
    };
    return pass;
}

int gp_transform(const Stack *stack, const Cache *cache, float *x, int rows) {
    Arena arena = {0};
    Pass pass = allocate_pass(&arena, stack, cache, rows);
    if (arena.failed)
        return arena_close(&arena);
    if (pass.turns)
        compute_turns(pass.turns, stack, pass.attention.past, rows);
    size_t cache_stride = cache ? (size_t)cache->capacity * stack->layers->key.outputs : 0;
    for (int i = 0; i < stack->depth; i++) {
        add_attention(&pass, &stack->layers[i], x);
        add_mlp(&pass, &stack->layers[i], x);
        pass.cached_keys += cache_stride;
        pass.cached_values += cache_stride;
    }
    return arena_close(&arena);
}
