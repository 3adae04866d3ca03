/* Both kernels read the keys a page at a time and keep a running softmax: when the highest score so far
 * rises, what was summed before fades by the difference. Scores are in powers of two. */
#include "attention.h"

#include <math.h>

#include "maths.h"
#include "pool.h"

#define BLOCK_KEYS PAGE_TOKENS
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

/* A task: some of the queries of one sequence that share a key head. They are counted row by row. */
typedef struct {
    const Sequence *sequence;
    float *queries; /* The sequence's first. */
    int key_head, first, count;
} Share;

INLINE int group_of(const Attention *a) {
    return a->heads / a->key_heads;
}

INLINE int row_of(const Attention *a, const Share *share, int q) {
    return (share->first + q) / group_of(a);
}

INLINE float *query_of(const Attention *a, const Share *share, int q) {
    int head = share->key_head * group_of(a) + (share->first + q) % group_of(a);
    return share->queries + ((size_t)row_of(a, share, q) * a->heads + head) * a->head_size;
}

INLINE int keys_seen_by(const Attention *a, const Share *share, int q) {
    return share->sequence->past + (a->causal ? row_of(a, share, q) + 1 : share->sequence->rows);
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

/* Lanes past the last query repeat it. */
static void start_tile(Tile *tile, const Attention *a, const Share *share) {
    float scale = LOG2_E / sqrtf(a->head_size);
    for (int lane = 0; lane < TILE_QUERIES; lane++) {
        int q = min_int(lane, share->count - 1);
        const float *query = query_of(a, share, q);
        for (int d = 0; d < a->head_size; d++)
            ((float *)tile->queries[d])[lane] = query[d] * scale;
        ((float *)tile->position)[lane] = share->sequence->past + row_of(a, share, q);
        ((float *)tile->peak)[lane] = HIDDEN;
        ((float *)tile->total)[lane] = 0;
    }
    memset(tile->out, 0, a->head_size * sizeof(Across));
}

static void attend_tile(const Attention *a, const Share *share) {
    int size = a->head_size;
    Tile tile;
    start_tile(&tile, a, share);
    for (int key = 0, end = keys_seen_by(a, share, share->count - 1); key < end; key += BLOCK_KEYS) {
        int count = min_int(BLOCK_KEYS, end - key);
        const half *keys = key_at(a, share->sequence, share->key_head, key);
        widen_block(tile.block, keys, count, size);
        score(&tile, count, size);
        if (key + count > keys_seen_by(a, share, 0))
            hide_later_keys(&tile, key, count);
        soften(&tile, count);
        widen_block(tile.block, keys + PAGE_TOKENS * size, count, size);
        mix_values(&tile, count, size);
    }
    for (int q = 0; q < share->count; q++) {
        float *out = query_of(a, share, q), scale = 1 / ((float *)tile.total)[q];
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

/* In decoding there are too few queries to fill the lanes, so the lanes run along one. */
static void attend_one(const Attention *a, const Share *share) {
    int size = a->head_size;
    float *query = query_of(a, share, 0), weights[BLOCK_KEYS], out[MAX_HEAD_SIZE] = {0}, peak = HIDDEN;
    Floats total = {0};
    for (int key = 0, end = keys_seen_by(a, share, 0); key < end; key += BLOCK_KEYS) {
        int count = min_int(BLOCK_KEYS, end - key);
        const half *keys = key_at(a, share->sequence, share->key_head, key);
        const half *values = keys + PAGE_TOKENS * size;
        for (int i = 0; i < count * size; i += 32)
            __builtin_prefetch(values + i);
        float before = peak;
        peak = fmaxf(peak, score_one(weights, query, keys, count, size));
        Floats fade = power_of_two(splat(before - peak));
        total *= fade;
        for (int i = 0; i < BLOCK_KEYS; i += LANES) {
            store(weights + i, power_of_two(load(weights + i) - peak));
            total += load(weights + i);
        }
        for (int d = 0; d < size; d += LANES) {
            Floats sum = {0};
            for (int i = 0; i < count; i++)
                sum += weights[i] * load_halves(values + i * size + d);
            store(out + d, load(out + d) * fade + sum);
        }
    }
    for (int d = 0; d < size; d += LANES)
        store(query + d, load(out + d) / sum_lanes(total));
}

INLINE int queries_per_task(const Sequence *sequence) {
    return sequence->rows <= FEW_ROWS ? 1 : TILE_QUERIES;
}

INLINE int tasks_per_key_head(const Attention *a, const Sequence *sequence) {
    return divide_up(sequence->rows * group_of(a), queries_per_task(sequence));
}

static void attend_share(const void *job, int index, int thread) {
    (void)thread;
    const Attention *a = job;
    const Sequence *sequence = a->sequences;
    float *queries = a->queries;
    for (; index >= a->key_heads * tasks_per_key_head(a, sequence); sequence++) {
        index -= a->key_heads * tasks_per_key_head(a, sequence);
        queries += (size_t)sequence->rows * a->heads * a->head_size;
    }
    int tasks = tasks_per_key_head(a, sequence), most = queries_per_task(sequence);
    int first = index % tasks * most;
    Share share = {sequence, queries, index / tasks, first,
                   min_int(most, sequence->rows * group_of(a) - first)};
    (most == 1 ? attend_one : attend_tile)(a, &share);
}

void attend(const Attention *a) {
    int tasks = 0;
    for (int i = 0; i < a->count; i++)
        tasks += a->key_heads * tasks_per_key_head(a, a->sequences + i);
    pool_run(attend_share, a, tasks);
}
