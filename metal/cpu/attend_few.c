/* Attention in decoding. There are too few queries to fill the lanes, so the lanes run along keys and values,
 * and the queries of a group share each load. */
#include <math.h>

#include "attention.h"

#define LINE_BYTES 64

typedef struct {
    Heads queries, out;
    Scores weights;
    Rounded rounded;
    Floats totals[MOST_QUERIES];
    float peaks[MOST_QUERIES];
} State;

INLINE void score_plain(State *state, const Stretch *stretch, int size, int count) {
    for (int key = 0; key < stretch->count; key++) {
        Floats sums[MOST_QUERIES] = {0};
        for (int d = 0; d < size; d += 32)
            __builtin_prefetch(stretch->values + key * size + d);
        for (int d = 0; d < size; d += LANES) {
            Floats numbers = load_halves(stretch->keys + key * size + d);
            UNROLLED for (int q = 0; q < count; q++) {
                sums[q] += load(state->queries[q] + d) * numbers;
            }
        }
        UNROLLED for (int q = 0; q < count; q++) {
            state->weights[q][key] = sum_lanes(sums[q]);
        }
    }
}

INLINE void mix_plain(State *state, const Stretch *stretch, int size, int count) {
    enum { WIDE = LANES == 16 ? 1 : 2 }; /* A head is a multiple of 16. */
    for (int d = 0; d < size; d += WIDE * LANES) {
        Floats sums[MOST_QUERIES][WIDE] = {0};
        for (int key = 0; key < stretch->count; key++) {
            UNROLLED for (int v = 0; v < WIDE; v++) {
                Floats numbers = load_halves(stretch->values + key * size + d + v * LANES);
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

static void soften(State *state, int q, const Stretch *stretch, int size) {
    float *weights = state->weights[q];
    for (int key = 0; key < stretch->hidden; key++)
        weights[key] = HIDDEN;
    for (int key = stretch->count; key < PAGE_TOKENS; key++)
        weights[key] = HIDDEN;
    Floats peaks = splat(state->peaks[q]);
    for (int key = 0; key < PAGE_TOKENS; key += LANES)
        peaks = maximum(peaks, load(weights + key));
    float peak = max_lane(peaks);
    if (peak > state->peaks[q]) {
        Floats fade = power_of_two(splat(state->peaks[q] - peak));
        for (int d = 0; d < size; d += LANES)
            store(state->out[q] + d, load(state->out[q] + d) * fade);
        state->totals[q] *= fade;
        state->peaks[q] = peak;
    }
    for (int key = 0; key < PAGE_TOKENS; key += LANES) {
        store(weights + key, power_of_two(load(weights + key) - peak));
        state->totals[q] += load(weights + key);
    }
}

/* Pages lie apart, so the hardware cannot see the next one coming. That page is asked for in pieces, between
 * the steps of the work: a core has room for only so many misses, and stalls if given a block at once. */
typedef struct {
    const char *start;
    int bytes, pieces;
} Ahead;

/* A plain page is read in order, so the hardware needs only a start on it. A packed block is read out of
 * order, so all of it is fetched. */
INLINE Ahead ahead_of(const Attention *a, Stretch next, int pieces) {
    if (next.keys)
        return (Ahead){(const char *)next.keys, 16 * a->head_size * sizeof(half), pieces};
    return (Ahead){(const char *)next.block.mean, block_bytes(a->codec), pieces};
}

INLINE void prefetch(Ahead ahead, int piece) {
    int lines = divide_up(ahead.bytes, LINE_BYTES);
    for (int line = piece * lines / ahead.pieces; line < (piece + 1) * lines / ahead.pieces; line++)
        __builtin_prefetch(ahead.start + line * LINE_BYTES);
}

INLINE void read_pages(State *state, const Attention *a, const Share *share, int count) {
    int size = a->head_size, end = keys_seen_by(a, share, 0), pages = divide_up(end, PAGE_TOKENS);
    int first = share->split ? share->split * pages / a->splits : first_page(share->sequence);
    for (int page = first, last = (share->split + 1) * pages / a->splits - 1; page <= last; page++) {
        Stretch stretch = stretch_of(a, share, page, end);
        Ahead ahead = ahead_of(a, stretch_of(a, share, min_int(page + 1, last), end), count + 2);
        prefetch(ahead, 0);
        if (stretch.keys)
            score_plain(state, &stretch, size, count);
        else
            score_packed(state->weights, a->codec, stretch.block, state->queries, &state->rounded, count);
        for (int q = 0; q < count; q++) {
            prefetch(ahead, 1 + q);
            soften(state, q, &stretch, size);
        }
        prefetch(ahead, 1 + count);
        if (stretch.keys)
            mix_plain(state, &stretch, size, count);
        else
            mix_packed(state->out, a->codec, stretch.block, state->weights, count);
    }
}

void attend_few(const Attention *a, const Share *share) {
    int size = a->head_size;
    State state;
    for (int q = 0; q < share->count; q++) {
        for (int d = 0; d < size; d += LANES) {
            store(state.queries[q] + d,
                  load(a->queries + head_of(a, share, q) * size + d) * (LOG2_E / sqrtf(size)));
            store(state.out[q] + d, splat(0));
        }
        state.totals[q] = splat(0);
        state.peaks[q] = HIDDEN;
    }
    if (share->sequence->packed)
        round_queries(&state.rounded, state.queries, share->count, size);
    if (share->count == 1)
        read_pages(&state, a, share, 1);
    else if (share->count == 2)
        read_pages(&state, a, share, 2);
    else if (share->count == 3)
        read_pages(&state, a, share, 3);
    else
        read_pages(&state, a, share, MOST_QUERIES);
    for (int q = 0; q < share->count; q++) {
        float total = sum_lanes(state.totals[q]), *to = a->queries + head_of(a, share, q) * size;
        if (a->splits > 1) {
            to = a->partials + (head_of(a, share, q) * a->splits + share->split) * (size + 2);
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
        float peak = HIDDEN, total = 0, *out = a->queries + head * size;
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
