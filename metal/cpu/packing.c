/* Turns a page of fp16 keys and values into TurboQuant's format, and back. It runs once in 64 tokens. */
#include <math.h>

#include "maths.h"
#include "packed.h"
#include "pool.h"

typedef struct {
    const Codec *codec;
    half *plain;
    void *packed;
    int tokens;
} Job;

/* Stores code r in words that lie `stride` apart, which start out as zeros. */
static void put_code(uint32_t *words, size_t stride, int r, uint32_t code, int bits) {
    int pair = r % UNIT_CODES / 2, planes = 16 / bits, high = r % 2 * 16;
    words += r / UNIT_CODES * bits * stride;
    if (pair < planes * bits)
        words[pair / planes * stride] |= code << (pair % planes * bits + high);
    else
        for (int bit = 0; bit < bits; bit++)
            words[bit * stride] |= (code >> bit & 1) << (15 + high);
}

/* Quantizes x, and returns the scale that gives the quantized vector the same length. */
static float quantize(uint8_t *codes, const float *x, int size, const Codebook *book) {
    float squares = 0, level_squares = 0;
    for (int d = 0; d < size; d++)
        squares += x[d] * x[d];
    float norm = sqrtf(squares);
    for (int d = 0; d < size; d++) {
        int code = 0;
        for (int step = 1 << (book->bits - 1); step; step /= 2)
            code += step * (x[d] > book->bounds[code + step - 1] * norm);
        float level = (book->steps[code] - 127.5f) / 128;
        level_squares += level * level;
        codes[d] = code;
    }
    return norm / sqrtf(level_squares);
}

static void narrow(half *to, const float *from, int count) {
    for (int i = 0; i < count; i += LANES)
        store_halves(to + i, clamp(load(from + i), MAX_HALF));
}

static void pack_head(const void *job, int head, int thread) {
    (void)thread;
    const Job *j = job;
    const Codec *codec = j->codec;
    int size = codec->size;
    const half *keys = j->plain + (size_t)head * 2 * PAGE_TOKENS * size, *values = keys + PAGE_TOKENS * size;
    Block block = block_at(codec, j->packed, head);
    float x[MAX_HEAD_SIZE] = {0}, key_scales[PAGE_TOKENS] = {0}, value_scales[PAGE_TOKENS] = {0};
    uint8_t codes[MAX_HEAD_SIZE];
    for (int t = 0; t < j->tokens; t++)
        for (int d = 0; d < size; d += LANES)
            store(x + d, load(x + d) + load_halves(keys + t * size + d) / (float)j->tokens);
    narrow(block.mean, x, size);
    for (int t = 0; t < j->tokens; t++) {
        for (int d = 0; d < size; d += LANES)
            store(x + d, load_halves(keys + t * size + d) - load_halves(block.mean + d));
        key_scales[t] = quantize(codes, x, size, &codec->keys);
        for (int d = 0; d < size; d++)
            put_code(block.keys + t, PAGE_TOKENS, d, codes[d], codec->keys.bits);
        for (int d = 0; d < size; d += LANES)
            store(x + d, load_halves(values + t * size + d));
        value_scales[t] = quantize(codes, x, size, &codec->values);
        for (int d = 0; d < size; d++)
            put_code(block.values + d, size, t, codes[d], codec->values.bits);
    }
    narrow(block.key_scales, key_scales, PAGE_TOKENS);
    narrow(block.value_scales, value_scales, PAGE_TOKENS);
}

static void unpack_head(const void *job, int head, int thread) {
    (void)thread;
    const Job *j = job;
    int size = j->codec->size;
    half *keys = j->plain + (size_t)head * 2 * PAGE_TOKENS * size;
    Block block = block_at(j->codec, j->packed, head);
    float wide[PAGE_TOKENS * MAX_HEAD_SIZE], key[MAX_HEAD_SIZE];
    widen_keys(wide, j->codec, block);
    for (int t = 0; t < j->tokens; t++) {
        for (int d = 0; d < size; d++)
            key[d] = wide[d * PAGE_TOKENS + t];
        narrow(keys + t * size, key, size);
    }
    widen_values(wide, j->codec, block);
    narrow(keys + PAGE_TOKENS * size, wide, j->tokens * size);
}

void gp_pack(const Codec *codec, uint16_t *plain, void *packed, int heads, int tokens) {
    pool_run(pack_head, &(Job){codec, plain, packed, tokens}, heads);
}

void gp_unpack(const Codec *codec, uint16_t *plain, void *packed, int heads, int tokens) {
    pool_run(unpack_head, &(Job){codec, plain, packed, tokens}, heads);
}
