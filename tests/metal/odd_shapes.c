/* Calls every exported kernel on odd shapes, for the sanitizers to watch. See test_sanitizers.py.
 *
 * Each array is an allocation of its own, of just the size that kernels.h promises. */
#include <math.h>
#include <stdio.h>

#include "arena.h"
#include "maths.h"
#include "packed.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define PICK(...) ((int[]){__VA_ARGS__})[roll(COUNT(((int[]){__VA_ARGS__})))]
#define EACH(name, ...)                                                                                      \
    for (int name##_at = 0, name##_all[] = {__VA_ARGS__}, name;                                              \
         name##_at < COUNT(name##_all) && (name = name##_all[name##_at], 1); name##_at++)
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

enum { DEPTH = 2 };

static void *blocks[1024];
static int num_blocks;
static bool is_broken; /* Some floats are then NaN, as if the weights were damaged. */

static void fail(const char *condition, int line) {
    fprintf(stderr, "Line %d requires %s\n", line, condition);
    exit(1);
}

static int roll(int sides) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (state >> 8) % sides;
}

static void *take(size_t size) {
    REQUIRE(num_blocks < COUNT(blocks));
    return blocks[num_blocks++] = malloc(size);
}

static void *copy(const void *from, size_t size) {
    return memcpy(take(size), from, size);
}

static void free_all(void) {
    while (num_blocks)
        free(blocks[--num_blocks]);
}

static float *floats(size_t count, float scale) {
    float *x = take(count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        x[i] = (roll(2001) - 1000) * scale / 1000;
    for (size_t i = 0; is_broken && i < count; i += 1 + roll(200))
        x[i] = (float[]){NAN, -NAN, INFINITY, -INFINITY, 3e38f}[roll(5)];
    return x;
}

static half *halves(size_t count) {
    half *x = take(count * sizeof(half));
    for (size_t i = 0; i < count; i++)
        x[i] = roll(2) << 15 | (0x3000 + roll(0xc00));
    return x;
}

/* New memory is filled with NaN, so this also finds a result that is unwritten, or made from such memory. */
static void finish(int status, const float *y, size_t count) {
    REQUIRE(status == 0);
    for (size_t i = 0; i < count; i++)
        REQUIRE(is_broken || isfinite(y[i]));
    free_all();
}

static const char *numbers(size_t count, ScaleType number) {
    if (number == FLOAT32)
        return (char *)floats(count, 0.001f);
    uint16_t *x = take(count * 2);
    for (size_t i = 0; i < count; i++)
        x[i] = (number == FLOAT16 ? 0x1400 : 0x3a80) + roll(64);
    return (char *)x;
}

/* With `slots`, it is the first of so many experts' matrices. */
static Matrix matrix(int outputs, int inputs, int bits, int group, int slots) {
    size_t weights = (size_t)max_int(slots, 1) * outputs * inputs;
    uint8_t *codes = take(weights * bits / 8);
    for (size_t i = 0; i < weights * bits / 8; i++)
        codes[i] = roll(256);
    ScaleType number = roll(3);
    const char *scales = numbers(weights / group, number), *offsets = numbers(weights / group, number);
    const float *bias = !slots && roll(2) ? floats(outputs, 1) : NULL;
    return (Matrix){codes, scales, offsets, bias, outputs, inputs, bits, group, number, 0.5f};
}

static Matrix any_matrix(int outputs, int inputs, int slots) {
    return matrix(outputs, inputs, PICK(4, 8), inputs % 128 ? inputs % 64 ? 32 : 64 : 128, slots);
}

static Norm norm(int width) {
    return (Norm){floats(width, 1), roll(2) ? floats(width, 1) : NULL, 1e-5f};
}

static Mlp mlp(int width, int hidden, int slots) {
    Matrix gate = slots || roll(2) ? any_matrix(hidden, width, slots) : (Matrix){0};
    return (Mlp){gate, any_matrix(hidden, width, slots), any_matrix(width, hidden, slots), roll(2)};
}

/* A provider that hands the experts over a few at a time, and reads all that it is given. */
static struct {
    int count, active, layer;
    bool is_wanted[32];
} provider;

static int request(int layer, const int *picks, const int *predictions, int rows) {
    provider.layer = layer;
    for (int i = 0; i < rows * provider.active; i++) {
        REQUIRE(0 <= picks[i] && picks[i] < provider.count);
        REQUIRE(!predictions || (0 <= predictions[i] && predictions[i] < provider.count));
        provider.is_wanted[picks[i]] = true;
    }
    return 1;
}

static int collect(ReadyExpert *ready) {
    int found = 0, most = PICK(1, 2, 32);
    for (int expert = provider.count - 1; expert >= 0 && found < most; expert--) {
        if (provider.is_wanted[expert])
            ready[found++] = (ReadyExpert){expert, provider.layer * provider.count + expert};
        provider.is_wanted[expert] = false;
    }
    return found;
}

static Experts *experts(int width, int count) {
    Experts made = {.first = mlp(width, PICK(32, 96), DEPTH * count), .count = count};
    provider.count = count;
    provider.active = made.active = min_int(count, PICK(1, 2, 3));
    if (roll(2))
        made.request = request, made.collect = collect;
    return copy(&made, sizeof made);
}

/* A matrix's inputs are a multiple of 32, which may take twice the heads. */
static Stack stack(int width, int head_size, int key_heads, int group) {
    key_heads *= key_heads * group * head_size % 32 ? 2 : 1;
    int keys = key_heads * head_size, queries = group * keys, hidden = PICK(32, 96, 160);
    Experts *mixture = roll(3) ? NULL : experts(width, PICK(1, 3, 7));
    Layer *layers = take(DEPTH * sizeof(Layer));
    for (Layer *layer = layers; layer < layers + DEPTH; layer++) {
        *layer = (Layer){.attention_norm = norm(width),
                         .mlp_norm = norm(width),
                         .query = any_matrix(queries, width, 0),
                         .key = any_matrix(keys, width, 0),
                         .value = any_matrix(keys, width, 0),
                         .output = any_matrix(width, queries, 0)};
        if (mixture)
            layer->router = any_matrix(mixture->count, width, 0);
        else
            layer->mlp = mlp(width, hidden, 0);
    }
    return (Stack){layers, DEPTH, head_size, PICK(0, 1000), mixture};
}

static Codebook codebook(int bits) {
    Codebook book = {.bits = bits};
    int last = (1 << bits) - 1;
    for (int code = 0; code <= last; code++)
        book.steps[code] = 255 * code / last;
    for (int code = 0; code < last; code++)
        book.bounds[code] = (code + 0.5f) / last - 0.5f;
    return book;
}

static Codec *codec(int size, int key_bits, int value_bits) {
    Codec made = {size, floats(size * size, 0.1f), floats(size * size, 0.1f), codebook(key_bits),
                  codebook(value_bits)};
    return copy(&made, sizeof made);
}

static void *zeros(size_t size) {
    return memset(take(size), 0, size);
}

static void *packed_page(const Codec *const *codecs, int key_heads) {
    char *page = zeros(key_heads * (block_bytes(codecs[0]) + block_bytes(codecs[1]))), *layer = page;
    for (int i = 0; i < DEPTH; layer += key_heads * block_bytes(codecs[i++]))
        gp_pack(codecs[i], halves(key_heads * 2 * PAGE_TOKENS * codecs[i]->size), layer, key_heads, 3);
    return page;
}

/* The places of tokens to come hold NaN, which no result may depend on. */
static half *plain_page(const Stack *s, int tokens) {
    int parts = DEPTH * 2 * s->layers->key.outputs / s->head_size, size = s->head_size;
    half *page = halves(parts * PAGE_TOKENS * size);
    for (int part = 0; part < parts; part++)
        memset(page + (part * PAGE_TOKENS + tokens) * size, 0xff, (PAGE_TOKENS - tokens) * size * 2);
    return page;
}

static Sequence sequence(const Stack *s, const Codec *const *codecs, int past, int rows) {
    int count = divide_up(past + rows, PAGE_TOKENS), packed = codecs ? past / PAGE_TOKENS : 0;
    int keys = s->layers->key.outputs;
    void **pages = take(count * sizeof(void *));
    for (int i = 0; i < count; i++)
        pages[i] = i < packed ? packed_page(codecs, keys / s->head_size)
                              : plain_page(s, max_int(0, min_int(PAGE_TOKENS, past - i * PAGE_TOKENS)));
    return (Sequence){pages, past, rows, packed, packed ? halves(DEPTH * 2 * SINK_TOKENS * keys) : NULL};
}

static void try_linear(int outputs, int inputs, int bits, int group, int rows) {
    Matrix m = matrix(outputs, inputs, bits, group, 0);
    Norm n = norm(inputs);
    float *y = take(rows * outputs * sizeof(float));
    finish(gp_linear(&m, roll(2) ? &n : NULL, floats(rows * inputs, 1), rows, y), y, rows * outputs);
}

static void try_experts(int width, int count, int rows) {
    Experts *e = experts(width, count);
    int routes = rows * e->active, *picks = take(routes * sizeof(int));
    for (int route = 0; route < routes; route++)
        picks[route] = roll(count);
    float *x = floats(rows * width, 1), *y = take(routes * width * sizeof(float));
    finish(gp_experts(e, roll(DEPTH), x, rows, picks, roll(2) ? picks : NULL, y), y, routes * width);
}

static void try_encode(int head_size, int key_heads, int group, int rows) {
    int width = PICK(32, 64, 96);
    Stack s = stack(width, head_size, key_heads, group);
    float *x = floats(rows * width, 1);
    finish(gp_encode(&s, x, rows), x, rows * width);
}

/* With no `bits`, the cache is plain. Sequences after the first are of any length. */
static void try_decode(int head_size, int group, int bits, int past, int rows, int count) {
    int width = PICK(32, 64, 96), all_rows = 0;
    Stack s = stack(width, head_size, head_size > 48 ? 1 : PICK(1, 3), group);
    const Codec **codecs = bits ? take(DEPTH * sizeof(Codec *)) : NULL;
    for (int i = 0; bits && i < DEPTH; i++)
        codecs[i] = i ? codec(head_size, PICK(2, 3, 4, 8), bits) : codec(head_size, bits, PICK(2, 3, 4, 8));
    Sequence *sequences = take(count * sizeof(Sequence));
    for (int i = 0; i < count; i++, past = PICK(0, 63, 65), rows = PICK(1, 4, 5)) {
        sequences[i] = sequence(&s, codecs, past, rows);
        all_rows += rows;
    }
    float *x = floats(all_rows * width, 1);
    finish(gp_decode(&s, codecs, sequences, count, x), x, all_rows * width);
}

static void try_packing(int size, int key_bits, int value_bits, int heads, int tokens) {
    Codec *c = codec(size, key_bits, value_bits);
    half *plain = halves(heads * 2 * PAGE_TOKENS * size);
    void *packed = zeros(heads * block_bytes(c));
    gp_pack(c, plain, packed, heads, tokens);
    gp_unpack(c, plain, packed, heads, tokens);
    free_all();
}

/* Vectors have 4, 8 or 16 lanes, and panels 8, 16 or 64 outputs. Rows go in 4s, 6s and 8s. */
static void sweep_linear(void) {
    EACH(bits, 4, 8) EACH(group, 32, 64, 128) {
        EACH(outputs, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 131) EACH(rows, 1, 5)
            try_linear(outputs, group * PICK(1, 2, 3), bits, group, rows);
        EACH(groups, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17) EACH(rows, 4, 7)
            try_linear(PICK(1, 9), group * groups, bits, group, rows);
        EACH(rows, 2, 3, 6, 8, 9, 11, 13, 17) try_linear(PICK(1, 7, 17), group, bits, group, rows);
    }
}

/* An expert takes 192 rows at a time. */
static void sweep_experts(void) {
    EACH(count, 1, 2, 5, 17) EACH(rows, 1, 3, 4, 5, 13) try_experts(PICK(32, 96, 128), count, rows);
    EACH(rows, 191, 192, 193, 197) try_experts(32, 1, rows);
}

/* Tiles have 12, 24 or 64 queries, tasks 4 queries or 16 rows, and pages 64 tokens. */
static void sweep_attention(void) {
    EACH(rows, 1, 3, 4, 5, 11, 12, 13, 15, 17, 23, 25, 63, 64, 65) try_encode(PICK(16, 32), 1, 1, rows);
    EACH(size, 16, 48, 80, 240, 256) EACH(rows, 2, 7) try_encode(size, 1, size > 48 ? 1 : 3, rows);
    EACH(bits, 0, 2, 3, 4, 8) {
        EACH(past, 0, 1, 63, 64, 65, 127, 129) try_decode(16, 2, bits, past, PICK(1, 2, 4, 5), 1);
        EACH(group, 1, 2, 3, 4, 5, 7) try_decode(PICK(16, 32), group, bits, 67, 1, 1);
        EACH(size, 48, 80, 256) try_decode(size, 1, bits, 64, 5, 2);
        try_decode(16, 2, bits, 61, 13, 3);
    }
    /* From 512 tokens, threads share a head. */
    EACH(bits, 0, 3) EACH(past, 511, 512, 769) try_decode(32, PICK(1, 5), bits, past, PICK(1, 3), 1);
}

static void sweep_packing(void) {
    EACH(size, 16, 32, 48, 240, 256) EACH(bits, 2, 3, 4, 8)
        try_packing(size, bits, PICK(2, 3, 4, 8), size > 48 ? 1 : 3, PICK(1, 2, 5));
    EACH(tokens, 1, 31, 32, 33, 63, 64) EACH(bits, 2, 3, 4, 8) try_packing(48, bits, bits, 1, tokens);
}

static void sweep_broken_numbers(void) {
    is_broken = true;
    EACH(bits, 4, 8) EACH(group, 32, 128) EACH(rows, 1, 5) try_linear(9, 2 * group, bits, group, rows);
    EACH(rows, 1, 5) EACH(bits, 0, 2, 3, 4, 8) try_decode(64, 2, bits, 65, rows, 1);
    EACH(rows, 1, 5) try_experts(64, 3, rows), try_encode(16, 2, 1, rows);
}

/* Each is a mistake that the sweeps rely on having caught. */
static void make_mistake(const char *name) {
    Matrix m = matrix(9, 64, 4, 32, 0);
    float *x = floats(64 - !strcmp(name, "short-input"), 1);
    float *y = floats(9 - !strcmp(name, "short-output"), 1);
    if (!strcmp(name, "misaligned"))
        m.scale_type = BFLOAT16, m.scales = (char *)zeros(64) + 1;
    gp_linear(&m, NULL, x, 1, y);
    Arena arena = {0};
    volatile char *piece = arena_alloc(&arena, 5, 1);
    arena_alloc(&arena, 5, 1);
    piece[!strcmp(name, "past-a-piece") ? 5 : !strcmp(name, "before-a-piece") ? -1 : 4] = 0;
    float *unwritten = arena_alloc(&arena, 9, sizeof(float));
    finish(0, !strcmp(name, "unwritten") ? unwritten : y, 9);
    arena_free(&arena);
}

int main(int count, char **words) {
    int threads = atoi(words[1]);
    REQUIRE(gp_start_threads(threads) == threads && gp_cpu_level() >= 0);
    if (count > 2) {
        make_mistake(words[2]);
        return 0;
    }
    sweep_linear();
    sweep_experts();
    sweep_attention();
    sweep_packing();
    sweep_broken_numbers();
    printf("%d lanes\n", LANES);
    return 0;
}
