/* Runs a whole stack of layers in one call, so that no Python runs between its matrices. */
#include <math.h>

#include "attention.h"
#include "experts.h"
#include "pool.h"

#define ROWS_PER_TASK 16

typedef struct {
    const Sequence *sequence;
    int token;
} TokenPosition;

typedef struct {
    Operand operand;
    float *keys, *values, *hidden; /* Each [rows][the outputs of its matrix], as are the queries. */
    float *rope_table;             /* [rows][head_size]: cosines, then sines; or NULL */
    TokenPosition *places;         /* [rows] */
    Attention attention;
    MoeState moe;
} Pass;

static void compute_rope_table(const Pass *pass, const Stack *stack) {
    int pairs = stack->head_size / 2;
    for (int i = 0; i < pairs; i++) {
        double frequency = pow(stack->rope_base, -(double)i / pairs);
        for (int row = 0; row < pass->operand.rows; row++) {
            pass->rope_table[row * 2 * pairs + i] = cos(pass->places[row].token * frequency);
            pass->rope_table[row * 2 * pairs + pairs + i] = sin(pass->places[row].token * frequency);
        }
    }
}

/* RoPE, which pairs each number in the first half of a head with its counterpart in the second. */
static void apply_rope(float *restrict x, const float *restrict rope_table, int heads, int size) {
    int pairs = size / 2;
    for (int head = 0; head < heads; head++, x += size) {
        for (int i = 0; i < pairs; i++) {
            float a = x[i], b = x[pairs + i], cosine = rope_table[i], sine = rope_table[pairs + i];
            x[i] = a * cosine - b * sine;
            x[pairs + i] = a * sine + b * cosine;
        }
    }
}

/* Multiplies each head by a square matrix. */
static void rotate_heads(float *x, int heads, const float *matrix, int size) {
    for (int head = 0; head < heads; head++, x += size) {
        Floats rotated[MAX_HEAD_SIZE / LANES];
        for (int d = 0; d < size; d += LANES) {
            Floats sums[4] = {0};
            for (int i = 0; i < size; i += 4)
                UNROLLED for (int j = 0; j < 4; j++) {
                    sums[j] += x[i + j] * load(matrix + (i + j) * size + d);
                }
            rotated[d / LANES] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
        memcpy(x, rotated, size * sizeof(float));
    }
}

static void unrotate_outputs(const void *job, int index, int thread) {
    (void)thread;
    const Pass *pass = job;
    const Attention *a = &pass->attention;
    int first = index * ROWS_PER_TASK, rows = min_int(ROWS_PER_TASK, pass->operand.rows - first);
    rotate_heads(a->queries + (size_t)first * a->heads * a->head_size, rows * a->heads, a->codec->inverse,
                 a->head_size);
}

static void store_kv(const Attention *a, TokenPosition place, const float *keys, const float *values) {
    int size = a->head_size;
    for (int head = 0; head < a->key_heads; head++, keys += size, values += size) {
        half *key = key_at(a, place.sequence, head, place.token), *value = key + PAGE_TOKENS * size;
        for (int d = 0; d < size; d += LANES) {
            store_halves(key + d, clamp(load(keys + d), MAX_HALF));
            store_halves(value + d, clamp(load(values + d), MAX_HALF));
        }
    }
}

static void rotate_and_store_kv(const void *job, int index, int thread) {
    (void)thread;
    const Pass *pass = job;
    const Attention *a = &pass->attention;
    int end = min_int((index + 1) * ROWS_PER_TASK, pass->operand.rows);
    for (int row = index * ROWS_PER_TASK; row < end; row++) {
        size_t start = (size_t)row * a->head_size;
        if (pass->rope_table) {
            apply_rope(a->queries + start * a->heads, pass->rope_table + start, a->heads, a->head_size);
            apply_rope(pass->keys + start * a->key_heads, pass->rope_table + start, a->key_heads,
                       a->head_size);
        }
        if (a->codec) {
            rotate_heads(a->queries + start * a->heads, a->heads, a->codec->rotation, a->head_size);
            rotate_heads(pass->keys + start * a->key_heads, a->key_heads, a->codec->rotation, a->head_size);
            rotate_heads(pass->values + start * a->key_heads, a->key_heads, a->codec->rotation, a->head_size);
        }
        store_kv(a, pass->places[row], pass->keys + start * a->key_heads,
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
    pool_run(rotate_and_store_kv, pass, divide_up(pass->operand.rows, ROWS_PER_TASK));
    attend(&pass->attention);
    if (pass->attention.codec)
        pool_run(unrotate_outputs, pass, divide_up(pass->operand.rows, ROWS_PER_TASK));
    operand_fill(&pass->operand, pass->attention.queries, NULL, &layer->output);
    multiply(&(Product){&layer->output, &pass->operand, x, ADD}, 1);
}

static Pass allocate_pass(Arena *arena, const Stack *stack, int rows) {
    const Layer *layer = stack->layers;
    int max_inputs = max_int(layer->query.inputs, max_int(layer->output.inputs, layer->mlp.down.inputs));
    return (Pass){
        .operand = operand_allocate(arena, rows, max_inputs),
        .keys = arena_alloc(arena, (size_t)rows * layer->key.outputs, sizeof(float)),
        .values = arena_alloc(arena, (size_t)rows * layer->key.outputs, sizeof(float)),
        .hidden = arena_alloc(arena, (size_t)rows * layer->mlp.up.outputs, sizeof(float)),
        .rope_table =
            stack->rope_base ? arena_alloc(arena, (size_t)rows * stack->head_size, sizeof(float)) : NULL,
        .places = arena_alloc(arena, rows, sizeof(TokenPosition)),
        .attention.queries = arena_alloc(arena, (size_t)rows * layer->query.outputs, sizeof(float)),
        .attention.heads = layer->query.outputs / stack->head_size,
        .attention.key_heads = layer->key.outputs / stack->head_size,
        .attention.head_size = stack->head_size,
        .attention.splits = 1,
        .moe = stack->experts ? moe_allocate(arena, stack->experts, rows) : (MoeState){0},
    };
}

static bool run_layers(Pass *pass, const Stack *stack, const Codec *const *codecs, float *x) {
    Attention *a = &pass->attention;
    TokenPosition *place = pass->places;
    for (const Sequence *sequence = a->sequences; sequence < a->sequences + a->count; sequence++)
        for (int row = 0; row < sequence->rows; row++)
            *place++ = (TokenPosition){sequence, sequence->past + row};
    if (pass->rope_table)
        compute_rope_table(pass, stack);
    for (int i = 0; i < stack->depth; i++) {
        const Layer *layer = stack->layers + i;
        a->layer = a->causal ? i : 0;
        a->codec = codecs ? codecs[i] : NULL;
        add_attention(pass, layer, x);
        a->packed_start += codecs ? a->key_heads * block_bytes(a->codec) : 0;
        if (!stack->experts)
            run_mlp(&pass->operand, &layer->mlp, x, &layer->mlp_norm, pass->hidden, x, ADD);
        else if (!add_moe(&pass->moe, &pass->operand, stack, i, x))
            return false;
    }
    return true;
}

int gp_encode(const Stack *stack, float *x, int rows) {
    Arena arena = {0};
    Pass pass = allocate_pass(&arena, stack, rows);
    /* No KV cache is kept, so all the layers reuse pages that are one layer deep. */
    size_t count = divide_up(rows, PAGE_TOKENS), page_size = 2 * PAGE_TOKENS * stack->layers->key.outputs;
    void **pages = arena_alloc(&arena, count, sizeof(void *));
    half *memory = arena_alloc(&arena, count * page_size, sizeof(half));
    if (!arena.failed) {
        for (size_t i = 0; i < count; i++)
            pages[i] = memory + i * page_size;
        pass.attention.sequences = &(Sequence){.pages = pages, .rows = rows};
        pass.attention.count = 1;
        arena.failed = !run_layers(&pass, stack, NULL, x);
    }
    return arena_free(&arena);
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
            arena_alloc(&arena, (size_t)rows * a->heads * a->splits, (a->head_size + 2) * sizeof(float));
    if (!arena.failed)
        arena.failed = !run_layers(&pass, stack, codecs, x);
    return arena_free(&arena);
}
