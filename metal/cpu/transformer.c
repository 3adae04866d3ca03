/* Runs a whole stack of layers in one call, so that nothing but kernels lies between its matrices. */
#include <math.h>

#include "attention.h"
#include "experts.h"
#include "pool.h"

#define ROWS_PER_TASK 16

typedef struct {
    const Sequence *sequence;
    int token;
} Place;

typedef struct {
    Operand operand;
    float *keys, *values, *hidden; /* Each [rows][the outputs of its matrix], as are the queries. */
    float *turns;                  /* [rows][head_size]: cosines, then sines; or NULL */
    Place *places;                 /* [rows] */
    Attention attention;
    Mixing mixing;
} Pass;

static void compute_turns(const Pass *pass, const Stack *stack) {
    int pairs = stack->head_size / 2;
    for (int i = 0; i < pairs; i++) {
        double frequency = pow(stack->rope_base, -(double)i / pairs);
        for (int row = 0; row < pass->operand.rows; row++) {
            pass->turns[row * 2 * pairs + i] = cos(pass->places[row].token * frequency);
            pass->turns[row * 2 * pairs + pairs + i] = sin(pass->places[row].token * frequency);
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

/* Multiplies each head by a square matrix. */
static void turn(float *x, int heads, const float *matrix, int size) {
    for (int head = 0; head < heads; head++, x += size) {
        Floats turned[MAX_HEAD_SIZE / LANES];
        for (int d = 0; d < size; d += LANES) {
            Floats sums[4] = {0};
            for (int i = 0; i < size; i += 4)
                UNROLLED for (int j = 0; j < 4; j++) {
                    sums[j] += x[i + j] * load(matrix + (i + j) * size + d);
                }
            turned[d / LANES] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
        memcpy(x, turned, size * sizeof(float));
    }
}

static void turn_back(const void *job, int index, int thread) {
    (void)thread;
    const Pass *pass = job;
    const Attention *a = &pass->attention;
    int first = index * ROWS_PER_TASK, rows = min_int(ROWS_PER_TASK, pass->operand.rows - first);
    turn(a->queries + (size_t)first * a->heads * a->head_size, rows * a->heads, a->codec->inverse,
         a->head_size);
}

static void remember(const Attention *a, Place place, const float *keys, const float *values) {
    int size = a->head_size;
    for (int head = 0; head < a->key_heads; head++, keys += size, values += size) {
        half *key = key_at(a, place.sequence, head, place.token), *value = key + PAGE_TOKENS * size;
        for (int d = 0; d < size; d += LANES) {
            store_halves(key + d, clamp(load(keys + d), LARGEST_HALF));
            store_halves(value + d, clamp(load(values + d), LARGEST_HALF));
        }
    }
}

static void rotate_and_remember(const void *job, int index, int thread) {
    (void)thread;
    const Pass *pass = job;
    const Attention *a = &pass->attention;
    int end = min_int((index + 1) * ROWS_PER_TASK, pass->operand.rows);
    for (int row = index * ROWS_PER_TASK; row < end; row++) {
        size_t start = (size_t)row * a->head_size;
        if (pass->turns) {
            rotate(a->queries + start * a->heads, pass->turns + start, a->heads, a->head_size);
            rotate(pass->keys + start * a->key_heads, pass->turns + start, a->key_heads, a->head_size);
        }
        if (a->codec) {
            turn(a->queries + start * a->heads, a->heads, a->codec->rotation, a->head_size);
            turn(pass->keys + start * a->key_heads, a->key_heads, a->codec->rotation, a->head_size);
            turn(pass->values + start * a->key_heads, a->key_heads, a->codec->rotation, a->head_size);
        }
        remember(a, pass->places[row], pass->keys + start * a->key_heads,
                 pass->values + start * a->key_heads);
    }
}

static void add_attention(Pass *pass, const Layer *layer, float *x) {
    operand_fill(&pass->operand, x, &layer->attention_norm, &layer->query);
    Product projections[] = {
        {&layer->query, &pass->operand, pass->attention.queries, STORE},
        {&layer->key, &pass->operand, pass->keys, STORE},
        {&layer->value, &pass->operand, pass->values, STORE},
    };
    multiply(projections, 3);
    pool_run(rotate_and_remember, pass, divide_up(pass->operand.rows, ROWS_PER_TASK));
    attend(&pass->attention);
    if (pass->attention.codec)
        pool_run(turn_back, pass, divide_up(pass->operand.rows, ROWS_PER_TASK));
    operand_fill(&pass->operand, pass->attention.queries, NULL, &layer->output);
    multiply(&(Product){&layer->output, &pass->operand, x, ADD}, 1);
}

static Pass allocate_pass(Arena *arena, const Stack *stack, int rows) {
    const Layer *layer = stack->layers;
    int most_inputs = max_int(layer->query.inputs, max_int(layer->output.inputs, layer->mlp.down.inputs));
    return (Pass){
        .operand = operand_allocate(arena, rows, most_inputs),
        .keys = arena_take(arena, (size_t)rows * layer->key.outputs, sizeof(float)),
        .values = arena_take(arena, (size_t)rows * layer->key.outputs, sizeof(float)),
        .hidden = arena_take(arena, (size_t)rows * layer->mlp.up.outputs, sizeof(float)),
        .turns = stack->rope_base ? arena_take(arena, (size_t)rows * stack->head_size, sizeof(float)) : NULL,
        .places = arena_take(arena, rows, sizeof(Place)),
        .attention.queries = arena_take(arena, (size_t)rows * layer->query.outputs, sizeof(float)),
        .attention.heads = layer->query.outputs / stack->head_size,
        .attention.key_heads = layer->key.outputs / stack->head_size,
        .attention.head_size = stack->head_size,
        .attention.splits = 1,
        .mixing = stack->experts ? mixing_allocate(arena, stack->experts, rows) : (Mixing){0},
    };
}

static bool run_layers(Pass *pass, const Stack *stack, const Codec *const *codecs, float *x) {
    Attention *a = &pass->attention;
    Place *place = pass->places;
    for (const Sequence *sequence = a->sequences; sequence < a->sequences + a->count; sequence++)
        for (int row = 0; row < sequence->rows; row++)
            *place++ = (Place){sequence, sequence->past + row};
    if (pass->turns)
        compute_turns(pass, stack);
    for (int i = 0; i < stack->depth; i++) {
        const Layer *layer = stack->layers + i;
        a->layer = a->causal ? i : 0;
        a->codec = codecs ? codecs[i] : NULL;
        add_attention(pass, layer, x);
        a->packed_start += codecs ? a->key_heads * block_bytes(a->codec) : 0;
        if (!stack->experts)
            run_mlp(&pass->operand, &layer->mlp, x, &layer->mlp_norm, pass->hidden, x, ADD);
        else if (!add_mixture(&pass->mixing, &pass->operand, stack, i, x))
            return false;
    }
    return true;
}

int gp_encode(const Stack *stack, float *x, int rows) {
    Arena arena = {0};
    Pass pass = allocate_pass(&arena, stack, rows);
    /* Nothing is kept, so the layers take turns with pages that are one layer deep. */
    size_t count = divide_up(rows, PAGE_TOKENS), page_size = 2 * PAGE_TOKENS * stack->layers->key.outputs;
    void **pages = arena_take(&arena, count, sizeof(void *));
    half *memory = arena_take(&arena, count * page_size, sizeof(half));
    if (!arena.failed) {
        for (size_t i = 0; i < count; i++)
            pages[i] = memory + i * page_size;
        pass.attention.sequences = &(Sequence){.pages = pages, .rows = rows};
        pass.attention.count = 1;
        arena.failed = !run_layers(&pass, stack, NULL, x);
    }
    return arena_close(&arena);
}

int gp_decode(const Stack *stack, const Codec *const *codecs, const Sequence *sequences, int count,
              float *x) {
    int rows = 0;
    for (int i = 0; i < count; i++)
        rows += sequences[i].rows;
    Arena arena = {0};
    Pass pass = allocate_pass(&arena, stack, rows);
    Attention *a = &pass.attention;
    a->sequences = sequences;
    a->count = count;
    a->causal = true;
    a->splits = choose_splits(sequences, count);
    if (a->splits > 1)
        a->partials =
            arena_take(&arena, (size_t)rows * a->heads * a->splits, (a->head_size + 2) * sizeof(float));
    if (!arena.failed)
        arena.failed = !run_layers(&pass, stack, codecs, x);
    return arena_close(&arena);
}
