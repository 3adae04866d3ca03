/* One head's block of keys and values in TurboQuant's format, which metal/codec.py describes. */
#pragma once

#include <stddef.h>

#include "kernels.h"

#define UNIT_CODES 32
#define MAX_QUERIES 4 /* that share one pass over a block */

typedef struct {
    uint16_t *mean;                      /* [head_size], fp16 */
    uint16_t *key_scales, *value_scales; /* [PAGE_TOKENS], fp16 */
    uint32_t *keys;                      /* [words][PAGE_TOKENS] */
    uint32_t *values;                    /* [words][head_size] */
} Block;

static inline size_t key_words(const Codec *codec) {
    return (codec->size + UNIT_CODES - 1) / UNIT_CODES * codec->keys.bits * PAGE_TOKENS;
}

static inline size_t block_bytes(const Codec *codec) {
    size_t value_words = PAGE_TOKENS / UNIT_CODES * codec->values.bits * codec->size;
    return 2 * (codec->size + 2 * PAGE_TOKENS) + 4 * (key_words(codec) + value_words);
}

/* Finds one head's block among the blocks of one layer. */
static inline Block block_at(const Codec *codec, void *blocks, size_t head) {
    uint16_t *mean = (uint16_t *)((char *)blocks + head * block_bytes(codec)), *scales = mean + codec->size;
    uint32_t *words = (uint32_t *)(scales + 2 * PAGE_TOKENS);
    return (Block){mean, scales, scales + PAGE_TOKENS, words, words + key_words(codec)};
}

/* Queries, quantized once for all the blocks that they attend to. */
typedef struct {
    int16_t codes[MAX_QUERIES][MAX_HEAD_SIZE];
    float scales[MAX_QUERIES], sums[MAX_QUERIES];
} QuantizedQueries;

typedef float Scores[MAX_QUERIES][PAGE_TOKENS];
typedef float Heads[MAX_QUERIES][MAX_HEAD_SIZE];

void round_queries(QuantizedQueries *rounded, const Heads queries, int count, int size);

/* Computes each query's product with each key. */
void score_packed(Scores scores, const Codec *codec, Block block, const Heads queries,
                  const QuantizedQueries *rounded, int count);

/* Adds each query's weighted sum of the values. */
void mix_packed(Heads out, const Codec *codec, Block block, const Scores weights, int count);

/* Unpack to fp32, which is faster for many queries. Keys are [head_size][PAGE_TOKENS], values transposed. */
void widen_keys(float *to, const Codec *codec, Block block);
void widen_values(float *to, const Codec *codec, Block block);
