/* Multiplies packed keys and values in place. A shift, a mask and a byte shuffle turn a vector of words
 * into pairs of levels, as 16-bit integers, and a few queries share each such vector. */

#define MAX_LANES 8 /* Every head size is a multiple of two such vectors. */

#include "packed.h"

#include <math.h>

#include "maths.h"

#define MIDDLE_STEP 127.5f
#define STEP (1.f / 128)
#define UNIT_PAIRS (UNIT_CODES / 2)

typedef int16_t Factors[MAX_QUERIES][MAX_HEAD_SIZE];

/* Pair `pair` of a unit whose words lie `stride` apart, as steps of the grid. */
INLINE Ints load_pair(const uint32_t *words, size_t stride, int pair, int bits, Ints table) {
    int planes = 16 / bits;
    Ints codes;
    if (bits == 3 && pair == UNIT_PAIRS - 1)
        codes = (load_ints(words) >> 15 & 0x10001) | (load_ints(words + stride) >> 14 & 0x20002) |
                (load_ints(words + 2 * stride) >> 13 & 0x40004);
    else
        codes =
            load_ints(words + pair / planes * stride) >> (pair % planes * bits) & ((1 << bits) - 1) * 0x10001;
    /* The lowest level is step 0, so the empty high bytes stay empty. */
    return bits == 8 ? codes : look_up_bytes(table, codes);
}

/* to[q][lane] = the sum over r of factors[q][r] * steps[r][lane], which is below 256 * 255 * 32767 < 2^31. */
INLINE void multiply_words(Heads to, const uint32_t *words, int units, int lanes, const Codebook *book,
                           const Factors factors, int bits, int count) {
    Ints table = load_table(book->steps);
    for (int lane = 0; lane < lanes; lane += 2 * LANES) {
        Ints sums[MAX_QUERIES][2] = {0};
        for (int unit = 0; unit < units; unit++) {
            const uint32_t *first = words + (size_t)unit * bits * lanes + lane;
            UNROLLED for (int pair = 0; pair < UNIT_PAIRS; pair++) {
                Ints left = load_pair(first, lanes, pair, bits, table);
                Ints right = load_pair(first + LANES, lanes, pair, bits, table);
                UNROLLED for (int q = 0; q < count; q++) {
                    Ints both = splat_pair(factors[q] + unit * UNIT_CODES + 2 * pair);
                    sums[q][0] = dot_pairs(sums[q][0], left, both);
                    sums[q][1] = dot_pairs(sums[q][1], right, both);
                }
            }
        }
        UNROLLED for (int q = 0; q < count; q++) {
            store(to[q] + lane, to_floats(sums[q][0]));
            store(to[q] + lane + LANES, to_floats(sums[q][1]));
        }
    }
}

#define FOR_COUNT(bits, count)                                                                               \
    case (bits) * 8 + (count):                                                                               \
        multiply_words(to, words, units, lanes, book, factors, bits, count);                                 \
        break;
#define FOR_WIDTH(bits) FOR_COUNT(bits, 1) FOR_COUNT(bits, 2) FOR_COUNT(bits, 3) FOR_COUNT(bits, 4)

/* The width and the count must be constants, for the sums to stay in registers. */
static void multiply_codes(Heads to, const uint32_t *words, int units, int lanes, const Codebook *book,
                           const Factors factors, int count) {
    switch (book->bits * 8 + count) { FOR_WIDTH(2) FOR_WIDTH(3) FOR_WIDTH(4) FOR_WIDTH(8) }
}

/* Quantizes x to 16 bits. Returns the scale of the codes, and stores their sum. */
static float round_factors(int16_t *codes, float *sum, const float *x, int count) {
    Floats peaks = {0};
    for (int i = 0; i < count; i += LANES)
        peaks = maximum(peaks, (Floats)((Ints)load(x + i) & INT32_MAX));
    float peak = fmaxf(max_lane(peaks), 1e-30f), inverse = INT16_MAX / peak;
    *sum = round_to_shorts(codes, x, inverse, count);
    return peak / INT16_MAX;
}

void round_queries(QuantizedQueries *rounded, const Heads queries, int count, int size) {
    memset(rounded->codes, 0, sizeof rounded->codes); /* A padded head's last codes must be zero. */
    for (int q = 0; q < count; q++)
        rounded->scales[q] = round_factors(rounded->codes[q], rounded->sums + q, queries[q], size);
}

void score_packed(Scores scores, const Codec *codec, Block block, const Heads queries,
                  const QuantizedQueries *rounded, int count) {
    Heads sums;
    int units = divide_up(codec->size, UNIT_CODES);
    multiply_codes(sums, block.keys, units, PAGE_TOKENS, &codec->keys, rounded->codes, count);
    for (int q = 0; q < count; q++) {
        Floats on_mean = {0};
        for (int d = 0; d < codec->size; d += LANES)
            on_mean += load(queries[q] + d) * load_halves(block.mean + d);
        float base = sum_lanes(on_mean), middle = MIDDLE_STEP * rounded->sums[q],
              scale = STEP * rounded->scales[q];
        for (int t = 0; t < PAGE_TOKENS; t += LANES)
            store(scores[q] + t,
                  base + (load(sums[q] + t) - middle) * scale * load_halves(block.key_scales + t));
    }
}

void mix_packed(Heads out, const Codec *codec, Block block, const Scores weights, int count) {
    QuantizedQueries rounded;
    for (int q = 0; q < count; q++) {
        float scaled[PAGE_TOKENS];
        for (int t = 0; t < PAGE_TOKENS; t += LANES)
            store(scaled + t, load(weights[q] + t) * load_halves(block.value_scales + t));
        rounded.scales[q] = round_factors(rounded.codes[q], rounded.sums + q, scaled, PAGE_TOKENS);
    }
    Heads sums;
    multiply_codes(sums, block.values, PAGE_TOKENS / UNIT_CODES, codec->size, &codec->values, rounded.codes,
                   count);
    for (int q = 0; q < count; q++) {
        float middle = MIDDLE_STEP * rounded.sums[q], scale = STEP * rounded.scales[q];
        for (int d = 0; d < codec->size; d += LANES)
            store(out[q] + d, load(out[q] + d) + (load(sums[q] + d) - middle) * scale);
    }
}

/* to[r][lane] = the level of code r, for r below `rows`. */
INLINE void widen_words(float *to, const uint32_t *words, int rows, int lanes, Ints table, int bits) {
    for (int unit = 0; unit * UNIT_CODES < rows; unit++, words += bits * lanes) {
        for (int lane = 0; lane < lanes; lane += LANES) {
            UNROLLED for (int pair = 0; pair < UNIT_PAIRS; pair++) {
                int row = unit * UNIT_CODES + 2 * pair;
                if (row < rows) {
                    Ints steps = load_pair(words + lane, lanes, pair, bits, table);
                    store(to + row * lanes + lane, (to_floats(steps & 0xffff) - MIDDLE_STEP) * STEP);
                    store(to + (row + 1) * lanes + lane, (to_floats(steps >> 16) - MIDDLE_STEP) * STEP);
                }
            }
        }
    }
}

static void widen_levels(float *to, const uint32_t *words, int rows, int lanes, const Codebook *book) {
    Ints table = load_table(book->steps);
    if (book->bits == 2)
        widen_words(to, words, rows, lanes, table, 2);
    else if (book->bits == 3)
        widen_words(to, words, rows, lanes, table, 3);
    else if (book->bits == 4)
        widen_words(to, words, rows, lanes, table, 4);
    else
        widen_words(to, words, rows, lanes, table, 8);
}

void widen_keys(float *to, const Codec *codec, Block block) {
    float mean[MAX_HEAD_SIZE];
    for (int d = 0; d < codec->size; d += LANES)
        store(mean + d, load_halves(block.mean + d));
    widen_levels(to, block.keys, codec->size, PAGE_TOKENS, &codec->keys);
    for (int t = 0; t < PAGE_TOKENS; t += LANES) {
        Floats scales = load_halves(block.key_scales + t);
        for (int d = 0; d < codec->size; d++)
            store(to + d * PAGE_TOKENS + t, load(to + d * PAGE_TOKENS + t) * scales + mean[d]);
    }
}

void widen_values(float *to, const Codec *codec, Block block) {
    float scales[PAGE_TOKENS];
    for (int t = 0; t < PAGE_TOKENS; t += LANES)
        store(scales + t, load_halves(block.value_scales + t));
    widen_levels(to, block.values, PAGE_TOKENS, codec->size, &codec->values);
    for (int t = 0; t < PAGE_TOKENS; t++)
        for (int d = 0; d < codec->size; d += LANES)
            store(to + t * codec->size + d, load(to + t * codec->size + d) * scales[t]);
}
