/* Attention in prefill and in the vision tower, for a tile of queries at a time. */
#include <math.h>

#include "attention.h"

#define TILE_ROWS 4

/* One number for each of a task's queries. With a query in each lane, softmax needs no shuffles. */
typedef Floats Across[TILE_VECTORS];

typedef struct {
    Across queries[MAX_HEAD_SIZE], out[MAX_HEAD_SIZE];
    Across weights[PAGE_TOKENS];
    Across position, peak, total, fade;
    float block[PAGE_TOKENS * MAX_HEAD_SIZE]; /* Keys, then values. */
} Tile;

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

/* Number d of key k is at block[k * key_stride + d * stride]. */
INLINE void score(Tile *tile, int count, int size, int key_stride, int stride) {
    for (int key = 0; key < count; key += TILE_ROWS) {
        Across sums[TILE_ROWS] = {0};
        accumulate(sums, tile->block + key * key_stride, key_stride, stride, tile->queries, size);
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

/* Lanes past the last query repeat it. */
static void start_tile(Tile *tile, const Attention *a, const Share *share) {
    float scale = LOG2_E / sqrtf(a->head_size);
    for (int lane = 0; lane < TILE_QUERIES; lane++) {
        int q = min_int(lane, share->count - 1);
        const float *query = a->queries + head_of(a, share, q) * a->head_size;
        for (int d = 0; d < a->head_size; d++)
            ((float *)tile->queries[d])[lane] = query[d] * scale;
        ((float *)tile->position)[lane] = share->sequence->past + row_of(a, share, q);
        ((float *)tile->peak)[lane] = HIDDEN;
        ((float *)tile->total)[lane] = 0;
    }
    memset(tile->out, 0, a->head_size * sizeof(Across));
}

static void read_stretch(Tile *tile, const Attention *a, const Share *share, const Stretch *stretch) {
    int size = a->head_size, count = stretch->count;
    if (stretch->keys) {
        widen_block(tile->block, stretch->keys, count, size);
        score(tile, count, size, size, 1);
    } else {
        widen_keys(tile->block, a->codec, stretch->block);
        score(tile, count, size, 1, PAGE_TOKENS);
    }
    for (int key = 0; key < stretch->hidden; key++)
        for (int v = 0; v < TILE_VECTORS; v++)
            tile->weights[key][v] = splat(HIDDEN);
    if (stretch->first + count > keys_seen_by(a, share, 0))
        hide_later_keys(tile, stretch->first, count);
    soften(tile, count);
    if (stretch->keys)
        widen_block(tile->block, stretch->values, count, size);
    else
        widen_values(tile->block, a->codec, stretch->block);
    mix_values(tile, count, size);
}

void attend_tile(const Attention *a, const Share *share) {
    int size = a->head_size, end = keys_seen_by(a, share, share->count - 1);
    Tile tile;
    start_tile(&tile, a, share);
    for (int page = first_page(share->sequence); page * PAGE_TOKENS < end; page++) {
        Stretch stretch = stretch_of(a, share, page, end);
        read_stretch(&tile, a, share, &stretch);
    }
    for (int q = 0; q < share->count; q++) {
        float *out = a->queries + head_of(a, share, q) * size, scale = 1 / ((float *)tile.total)[q];
        for (int d = 0; d < size; d++)
            out[d] = ((float *)tile.out[d])[q] * scale;
    }
}
