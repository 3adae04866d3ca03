/* Attention in decoding. There are too few queries to fill the lanes, so the lanes run along keys and values,
 * and the queries of a group share each load. */
#include <math.h>

#include "attention.h"

#define LINE_BYTES 64

typedef struct {
    Heads queries, out;
    Scores weights;
    QuantizedQueries rounded;
    Floats totals[MAX_QUERIES];
    float peaks[MAX_QUERIES];
} State;

INLINE void score_unpacked(State *state, const KeyRange *range, int size, int count) {
    for (int key = 0; key < range->count; key++) {
        Floats sums[MAX_QUERIES] = {0};
        for (int d = 0; d < size; d += 32)
            __builtin_prefetch(range->values + key * size + d);
        for (int d = 0; d < size; d += LANES) {
            Floats numbers = load_halves(range->keys + key * size + d);
            UNROLLED for (int q = 0; q < count; q++) {
                sums[q] += load(state->queries[q] + d) * numbers;
            }
        }
        UNROLLED for (int q = 0; q < count; q++) {
            state->weights[q][key] = sum_lanes(sums[q]);
        }
    }
}

INLINE void mix_unpacked(State *state, const KeyRange *range, int size, int count) {
    enum { WIDE = LANES == 16 ? 1 : 2 }; /* A head is a multiple of 16. */
    for (int d = 0; d < size; d += WIDE * LANES) {
        Floats sums[MAX_QUERIES][WIDE] = {0};
        for (int key = 0; key < range->count; key++) {
            UNROLLED for (int v = 0; v < WIDE; v++) {
                Floats numbers = load_halves(range->values + key * size + d + v * LANES);
                UNROLLED for (int q = 0; q < count; q++) {
                    sums[q][v] += state->weights[q][key] * numbers;
                }
            }
        }
        UNROLLED for (int q = 0; q < count; q++) {
            UNROLLED for (int v = 0; v < WIDE; v++) {
                store(state->out[q] + d + v * LANES, load(state->out[q] + d + v * LANES) + sums[q][v]);
            }
        }
    }
}

static void update_softmax(State *state, int q, const KeyRange *range, int size) {
    float *weights = state->weights[q];
    for (int key = 0; key < range->masked; key++)
        weights[key] = MASKED;
    for (int key = range->count; key < PAGE_TOKENS; key++)
        weights[key] = MASKED;
    Floats peaks = splat(state->peaks[q]);
    for (int key = 0; key < PAGE_TOKENS; key += LANES)
        peaks = maximum(peaks, load(weights + key));
    float peak = max_lane(peaks);
    if (peak > state->peaks[q]) {
        Floats rescale = power_of_two(splat(state->peaks[q] - peak));
        for (int d = 0; d < size; d += LANES)
            store(state->out[q] + d, load(state->out[q] + d) * rescale);
        state->totals[q] *= rescale;
        state->peaks[q] = peak;
    }
    for (int key = 0; key < PAGE_TOKENS; key += LANES) {
        store(weights + key, power_of_two(load(weights + key) - peak));
        state->totals[q] += load(weights + key);
    }
}

/* Pages are not contiguous, so the hardware cannot predict the next one. It is prefetched in pieces, between
 * the steps of the work: a core can have only a few cache misses in flight, and stalls on a whole block. */
typedef struct {
    const char *start;
    int bytes, pieces;
} Prefetch;

/* An unpacked page is read in order, so only its start needs prefetching. A packed block is read out of
 * order, so all of it is prefetched. */
INLINE Prefetch plan_prefetch(const Attention *a, KeyRange next, int pieces) {
    if (next.keys)
        return (Prefetch){(const char *)next.keys, 16 * a->head_size * sizeof(half), pieces};
    return (Prefetch){(const char *)next.block.mean, block_bytes(a->codec), pieces};
}

INLINE void prefetch(Prefetch ahead, int piece) {
    int lines = divide_up(ahead.bytes, LINE_BYTES);
    for (int line = piece * lines / ahead.pieces; line < (piece + 1) * lines / ahead.pieces; line++)
        __builtin_prefetch(ahead.start + line * LINE_BYTES);
}

INLINE void attend_pages(State *state, const Attention *a, const AttentionTask *task, int count) {
    int size = a->head_size, end = keys_seen_by(a, task, 0), pages = divide_up(end, PAGE_TOKENS);
    int first = task->split ? task->split * pages / a->splits : first_page(task->sequence);
    for (int page = first, last = (task->split + 1) * pages / a->splits - 1; page <= last; page++) {
        KeyRange range = key_range(a, task, page, end);
        Prefetch ahead = plan_prefetch(a, key_range(a, task, min_int(page + 1, last), end), count + 2);
        prefetch(ahead, 0);
        if (range.keys)
            score_unpacked(state, &range, size, count);
        else
            score_packed(state->weights, a->codec, range.block, state->queries, &state->rounded, count);
        for (int q = 0; q < count; q++) {
            prefetch(ahead, 1 + q);
            update_softmax(state, q, &range, size);
        }
        prefetch(ahead, 1 + count);
        if (range.keys)
            mix_unpacked(state, &range, size, count);
        else
            mix_packed(state->out, a->codec, range.block, state->weights, count);
    }
}

void attend_few(const Attention *a, const AttentionTask *task) {
    int size = a->head_size;
    State state;
    for (int q = 0; q < task->count; q++) {
        for (int d = 0; d < size; d += LANES) {
            store(state.queries[q] + d,
                  load(a->queries + head_of(a, task, q) * size + d) * (LOG2_E / sqrtf(size)));
            store(state.out[q] + d, splat(0));
        }
        state.totals[q] = splat(0);
        state.peaks[q] = MASKED;
    }
    if (task->sequence->packed)
        round_queries(&state.rounded, state.queries, task->count, size);
    if (task->count == 1)
        attend_pages(&state, a, task, 1);
    else if (task->count == 2)
        attend_pages(&state, a, task, 2);
    else if (task->count == 3)
        attend_pages(&state, a, task, 3);
    else
        attend_pages(&state, a, task, MAX_QUERIES);
    for (int q = 0; q < task->count; q++) {
        float total = sum_lanes(state.totals[q]), *to = a->queries + head_of(a, task, q) * size;
        if (a->splits > 1) {
            to = a->partials + (head_of(a, task, q) * a->splits + task->split) * (size + 2);
            to[size] = state.peaks[q];
            to[size + 1] = total;
        }
        for (int d = 0; d < size; d += LANES)
            store(to + d, load(state.out[q] + d) / total);
    }
}

void merge_splits(const Attention *a, int rows) {
    int size = a->head_size, stride = size + 2;
    for (size_t head = 0; head < (size_t)rows * a->heads; head++) {
        const float *first = a->partials + head * a->splits * stride, *end = first + a->splits * stride;
        float peak = MASKED, total = 0, *out = a->queries + head * size;
        for (const float *part = first; part < end; part += stride)
            peak = fmaxf(peak, part[size]);
        for (const float *part = first; part < end; part += stride)
            total += exp2f(part[size] - peak) * part[size + 1];
        memset(out, 0, size * sizeof(float));
        for (const float *part = first; part < end; part += stride) {
            float weight = exp2f(part[size] - peak) * part[size + 1] / total;
            for (int d = 0; d < size; d += LANES)
                store(out + d, load(out + d) + weight * load(part + d));
        }
    }
}
