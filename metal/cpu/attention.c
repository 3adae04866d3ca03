/* Both kernels read the keys a block at a time and keep a running softmax: when the highest score so far
 * rises, what was summed before fades by the difference. Scores are in powers of two. */
#include "attention.h"

#include <math.h>

#include "kernels.h"
#include "maths.h"
#include "pool.h"

#define BLOCK_KEYS 64
#define FEW_ROWS 4
#define TILE_ROWS 4
#define TILE_VECTORS (LANES == 16 ? 4 : 3)
#define TILE_QUERIES (TILE_VECTORS * LANES)
#define HIDDEN (-1e30f)

/* One number for each of a task's queries. With a query in each lane, softmax needs no shuffles. */
typedef Floats Across[TILE_VECTORS];

typedef struct {
    Across queries[MAX_HEAD_SIZE], out[MAX_HEAD_SIZE];
    Across weights[BLOCK_KEYS];
    Across position, peak, total, fade;
    float block[BLOCK_KEYS * MAX_HEAD_SIZE]; /* Keys, then values. */
} Tile;

INLINE size_t head_start(const Attention *a, int head) {
    return (size_t)(head / (a->heads / a->key_heads)) * a->capacity * a->head_size;
}

INLINE size_t query_start(const Attention *a, int row, int head) {
    return ((size_t)row * a->heads + head) * a->head_size;
}

INLINE int keys_seen_by(const Attention *a, int row) {
    return a->past + (a->causal ? row + 1 : a->rows);
}

/* sums[r] += the sum over i of numbers[r * row_stride + i * stride] * vectors[i] */
INLINE void accumulate(Across sums[TILE_ROWS], const float *numbers, size_t row_stride, size_t stride,
                       const Across *vectors, int count) {
    for (int i = 0; i < count; i++) {
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            Floats number = splat(numbers[r * row_stride + i * stride]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                sums[r][v] += number * vectors[i][v];
            }
        }
    }
}

/* Pads to a whole number of tile rows. */
static void widen_block(float *block, const half *from, int count, int size) {
    for (int i = 0; i < count * size; i += LANES)
        store(block + i, load_halves(from + i));
    for (int i = count * size; i < divide_up(count, TILE_ROWS) * TILE_ROWS * size; i += LANES)
        store(block + i, splat(0));
}

static void score(Tile *tile, int count, int size) {
    for (int key = 0; key < count; key += TILE_ROWS) {
        Across sums[TILE_ROWS] = {0};
        accumulate(sums, tile->block + key * size, size, 1, tile->queries, size);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                tile->weights[key + r][v] = sums[r][v];
            }
        }
    }
}

static void hide_later_keys(Tile *tile, int first_key, int count) {
    for (int key = 0; key < count; key++) {
        for (int v = 0; v < TILE_VECTORS; v++) {
            Ints later = tile->position[v] < (float)(first_key + key);
            tile->weights[key][v] =
                (Floats)(((Ints)tile->weights[key][v] & ~later) | ((Ints)splat(HIDDEN) & later));
        }
    }
}

static void soften(Tile *tile, int count) {
    for (int v = 0; v < TILE_VECTORS; v++) {
        Floats peak = tile->peak[v], total = {0};
        for (int key = 0; key < count; key++)
            peak = maximum(peak, tile->weights[key][v]);
        for (int key = 0; key < count; key++)
            total += tile->weights[key][v] = power_of_two(tile->weights[key][v] - peak);
        tile->fade[v] = power_of_two(tile->peak[v] - peak);
        tile->total[v] = tile->total[v] * tile->fade[v] + total;
        tile->peak[v] = peak;
    }
}

static void mix_values(Tile *tile, int count, int size) {
    for (int d = 0; d < size; d += TILE_ROWS) {
        Across sums[TILE_ROWS] = {0};
        accumulate(sums, tile->block + d, 1, size, tile->weights, count);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                tile->out[d + r][v] = tile->out[d + r][v] * tile->fade[v] + sums[r][v];
            }
        }
    }
}

/* Lanes past the last row repeat it. */
static void start_tile(Tile *tile, const Attention *a, int head, int first_row) {
    float scale = LOG2_E / sqrtf(a->head_size);
    for (int q = 0; q < TILE_QUERIES; q++) {
        int row = min_int(first_row + q, a->rows - 1);
        const float *query = a->queries + query_start(a, row, head);
        for (int d = 0; d < a->head_size; d++)
            ((float *)tile->queries[d])[q] = query[d] * scale;
        ((float *)tile->position)[q] = a->past + row;
        ((float *)tile->peak)[q] = HIDDEN;
        ((float *)tile->total)[q] = 0;
    }
    memset(tile->out, 0, a->head_size * sizeof(Across));
}

static void attend_tile(const void *job, int index, int thread) {
    (void)thread;
    const Attention *a = job;
    int tiles = divide_up(a->rows, TILE_QUERIES), head = index / tiles, size = a->head_size;
    int first_row = index % tiles * TILE_QUERIES, rows = min_int(TILE_QUERIES, a->rows - first_row);
    Tile tile;
    start_tile(&tile, a, head, first_row);
    for (int key = 0, end = keys_seen_by(a, first_row + rows - 1); key < end; key += BLOCK_KEYS) {
        int count = min_int(BLOCK_KEYS, end - key);
        size_t start = head_start(a, head) + (size_t)key * size;
        widen_block(tile.block, a->keys + start, count, size);
        score(&tile, count, size);
        if (key + count > keys_seen_by(a, first_row))
            hide_later_keys(&tile, key, count);
        soften(&tile, count);
        widen_block(tile.block, a->values + start, count, size);
        mix_values(&tile, count, size);
    }
    for (int q = 0; q < rows; q++) {
        float *out = a->out + query_start(a, first_row + q, head), scale = 1 / ((float *)tile.total)[q];
        for (int d = 0; d < size; d++)
            out[d] = ((float *)tile.out[d])[q] * scale;
    }
}

/* Returns the block's highest score. */
static float score_one(float *scores, const float *query, const half *keys, int count, int size) {
    float scale = LOG2_E / sqrtf(size), peak = HIDDEN;
    for (int key = 0; key < count; key++) {
        Floats sum = {0};
        for (int d = 0; d < size; d += LANES)
            sum += load(query + d) * load_halves(keys + key * size + d);
        scores[key] = sum_lanes(sum) * scale;
        peak = scores[key] > peak ? scores[key] : peak;
    }
    for (int key = count; key < BLOCK_KEYS; key++)
        scores[key] = HIDDEN;
    return peak;
}

/* In decoding there is one query a head, so the lanes run along it. */
static void attend_one(const void *job, int index, int thread) {
    (void)thread;
    const Attention *a = job;
    int head = index / a->rows, row = index % a->rows, size = a->head_size;
    float weights[BLOCK_KEYS], out[MAX_HEAD_SIZE] = {0}, peak = HIDDEN;
    Floats total = {0};
    for (int key = 0, end = keys_seen_by(a, row); key < end; key += BLOCK_KEYS) {
        int count = min_int(BLOCK_KEYS, end - key);
        size_t start = head_start(a, head) + (size_t)key * size;
        for (int i = 0; i < count * size; i += 32)
            __builtin_prefetch(a->values + start + i);
        float before = peak;
        peak = fmaxf(
            peak, score_one(weights, a->queries + query_start(a, row, head), a->keys + start, count, size));
        Floats fade = power_of_two(splat(before - peak));
        total *= fade;
        for (int i = 0; i < BLOCK_KEYS; i += LANES) {
            store(weights + i, power_of_two(load(weights + i) - peak));
            total += load(weights + i);
        }
        for (int d = 0; d < size; d += LANES) {
            Floats sum = {0};
            for (int i = 0; i < count; i++)
                sum += weights[i] * load_halves(a->values + start + i * size + d);
            store(out + d, load(out + d) * fade + sum);
        }
    }
    for (int d = 0; d < size; d += LANES)
        store(a->out + query_start(a, row, head) + d, load(out + d) / sum_lanes(total));
}

void attend(const Attention *a) {
    if (a->rows <= FEW_ROWS)
        pool_run(attend_one, a, a->heads * a->rows);
    else
        pool_run(attend_tile, a, a->heads * divide_up(a->rows, TILE_QUERIES));
}
