/* Attention in prefill and in the vision encoder, for a tile of queries at a time. */
#include <math.h>

#include "attention.h"

#define TILE_ROWS 4

/* One number for each of a task's queries. With a query in each lane, softmax needs no shuffles. */
typedef Floats PerQuery[TILE_VECTORS];

typedef struct {
    PerQuery queries[MAX_HEAD_SIZE], out[MAX_HEAD_SIZE];
    PerQuery weights[PAGE_TOKENS];
    PerQuery position, peak, total, rescale;
    float block[PAGE_TOKENS * MAX_HEAD_SIZE]; /* Keys, then values. */
} Tile;

/* sums[r] += the sum over i of numbers[r * row_stride + i * stride] * vectors[i] */
INLINE void accumulate(PerQuery sums[TILE_ROWS], const float *numbers, size_t row_stride, size_t stride,
                       const PerQuery *vectors, int count) {
    for (int i = 0; i < count; i++) {
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            Floats number = splat(numbers[r * row_stride + i * stride]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                sums[r][v] += number * vectors[i][v];
            }
        }
    }
}

/* Converts fp16 to fp32, and pads to a whole number of tile rows. */
static void widen_block(float *block, const half *from, int count, int size) {
    for (int i = 0; i < count * size; i += LANES)
        store(block + i, load_halves(from + i));
    for (int i = count * size; i < divide_up(count, TILE_ROWS) * TILE_ROWS * size; i += LANES)
        store(block + i, splat(0));
}

/* Number d of key k is at block[k * key_stride + d * stride]. */
INLINE void score(Tile *tile, int count, int size, int key_stride, int stride) {
    for (int key = 0; key < count; key += TILE_ROWS) {
        PerQuery sums[TILE_ROWS] = {0};
        accumulate(sums, tile->block + key * key_stride, key_stride, stride, tile->queries, size);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                tile->weights[key + r][v] = sums[r][v];
            }
        }
    }
}

static void mask_later_keys(Tile *tile, int first_key, int count) {
    for (int key = 0; key < count; key++) {
        for (int v = 0; v < TILE_VECTORS; v++) {
            Ints later = tile->position[v] < (float)(first_key + key);
            tile->weights[key][v] =
                (Floats)(((Ints)tile->weights[key][v] & ~later) | ((Ints)splat(MASKED) & later));
        }
    }
}

static void update_softmax(Tile *tile, int count) {
    for (int v = 0; v < TILE_VECTORS; v++) {
        Floats peak = tile->peak[v], total = {0};
        for (int key = 0; key < count; key++)
            peak = maximum(peak, tile->weights[key][v]);
        for (int key = 0; key < count; key++)
            total += tile->weights[key][v] = power_of_two(tile->weights[key][v] - peak);
        tile->rescale[v] = power_of_two(tile->peak[v] - peak);
        tile->total[v] = tile->total[v] * tile->rescale[v] + total;
        tile->peak[v] = peak;
    }
}

static void mix_values(Tile *tile, int count, int size) {
    for (int d = 0; d < size; d += TILE_ROWS) {
        PerQuery sums[TILE_ROWS] = {0};
        accumulate(sums, tile->block + d, 1, size, tile->weights, count);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                tile->out[d + r][v] = tile->out[d + r][v] * tile->rescale[v] + sums[r][v];
            }
        }
    }
}

/* Loads the queries. Lanes past the last query repeat it. */
static void start_tile(Tile *tile, const Attention *a, const AttentionTask *task) {
    float scale = LOG2_E / sqrtf(a->head_size);
    for (int lane = 0; lane < TILE_QUERIES; lane++) {
        int q = min_int(lane, task->count - 1);
        const float *query = a->queries + head_of(a, task, q) * a->head_size;
        for (int d = 0; d < a->head_size; d++)
            ((float *)tile->queries[d])[lane] = query[d] * scale;
        ((float *)tile->position)[lane] = task->sequence->past + row_of(a, task, q);
        ((float *)tile->peak)[lane] = MASKED;
        ((float *)tile->total)[lane] = 0;
    }
    memset(tile->out, 0, a->head_size * sizeof(PerQuery));
}

static void attend_range(Tile *tile, const Attention *a, const AttentionTask *task, const KeyRange *range) {
    int size = a->head_size, count = range->count;
    if (range->keys) {
        widen_block(tile->block, range->keys, count, size);
        score(tile, count, size, size, 1);
    } else {
        widen_keys(tile->block, a->codec, range->block);
        score(tile, count, size, 1, PAGE_TOKENS);
    }
    for (int key = 0; key < range->masked; key++)
        for (int v = 0; v < TILE_VECTORS; v++)
            tile->weights[key][v] = splat(MASKED);
    if (range->first + count > keys_seen_by(a, task, 0))
        mask_later_keys(tile, range->first, count);
    update_softmax(tile, count);
    if (range->keys)
        widen_block(tile->block, range->values, count, size);
    else
        widen_values(tile->block, a->codec, range->block);
    mix_values(tile, count, size);
}

void attend_tile(const Attention *a, const AttentionTask *task) {
    int size = a->head_size, end = keys_seen_by(a, task, task->count - 1);
    Tile tile;
    start_tile(&tile, a, task);
    for (int page = first_page(task->sequence); page * PAGE_TOKENS < end; page++) {
        KeyRange range = key_range(a, task, page, end);
        attend_range(&tile, a, task, &range);
    }
    for (int q = 0; q < task->count; q++) {
        float *out = a->queries + head_of(a, task, q) * size, scale = 1 / ((float *)tile.total)[q];
        for (int d = 0; d < size; d++)
            out[d] = ((float *)tile.out[d])[q] * scale;
    }
}
