// Attention straight from packed blocks, for one split of the sequence.
//
// A threadgroup is one simdgroup, and serves G queries that share a key head. It takes every `splits`-th
// block, and then every `splits`-th unpacked token. Lanes run across tokens for keys and across dimensions
// for values, as the words do, so loads are contiguous and no product needs a sum across lanes.
//
// Template: D (a head's size), G, KEY_BITS, VALUE_BITS. Scores are in powers of two.

constexpr int KEY_UNITS = (D + UNIT_CODES - 1) / UNIT_CODES;
constexpr int LANE_DIMS = KEY_UNITS; // The dimensions of one lane: lane, lane + 32, ...
const int lane = int(thread_index_in_simdgroup);
const int split = int(threadgroup_position_in_grid.x), splits = int(threadgroups_per_grid.x);
const int head = int(threadgroup_position_in_grid.z), first = int(threadgroup_position_in_grid.y) * G;
const int num_queries = queries_shape[1], num_blocks = means_shape[1], num_plain = plain_keys_shape[1];

threadgroup float4 shared_queries[KEY_UNITS * UNIT_CODES];
threadgroup float4 weights[BLOCK_TOKENS];

// Lane i holds level i, repeated, so a shuffle looks a code up. Eight-bit levels are evenly spaced.
const float key_level = levels[lane % (KEY_BITS == 8 ? 1 : 1 << KEY_BITS)];
const float value_level = levels[16 + lane % (VALUE_BITS == 8 ? 1 : 1 << VALUE_BITS)];
#define SPREAD(w, r)                                                                                         \
    ((w[0] >> TOP_OF(r) & 1u) | (w[1] >> (TOP_OF(r) - 1) & 2u) | (w[2] >> (TOP_OF(r) - 2) & 4u))
#define LEVEL(w, r, bits, table)                                                                             \
    ((bits) == 8                                                                                             \
         ? float(w[WORD_OF(r, bits)] >> SHIFT_OF(r, bits) & 255u) * (1.0f / 128) - 127.5f / 128              \
         : simd_shuffle(table, ushort(IS_SPREAD(r, bits) ? SPREAD(w, r)                                      \
                                                         : w[WORD_OF(r, bits)] >> SHIFT_OF(r, bits) & 31u)))

float own_queries[LANE_DIMS][G], out[LANE_DIMS][G], peak[G], total[G];
UNROLLED for (int s = 0; s < LANE_DIMS; s++) {
    const int d = s * 32 + lane;
    float4 four = float4(0.0f);
    UNROLLED for (int g = 0; g < G; g++) {
        const int query = head * num_queries + min(first + g, num_queries - 1);
        own_queries[s][g] = d < D ? float(queries[query * D + d]) * 1.44269504f : 0.0f;
        four[g] = own_queries[s][g];
        out[s][g] = 0.0f;
    }
    shared_queries[d] = four;
}
UNROLLED for (int g = 0; g < G; g++) {
    peak[g] = MASKED;
    total[g] = 0.0f; // This lane's part.
}
simdgroup_barrier(mem_flags::mem_threadgroup);

// When the highest score rises, the earlier sums are rescaled by the difference.
#define RAISE_PEAK(g, to)                                                                                    \
    if (to > peak[g]) {                                                                                      \
        const float rescale = fast::exp2(peak[g] - to);                                                      \
        peak[g] = to;                                                                                        \
        total[g] *= rescale;                                                                                 \
        UNROLLED for (int s = 0; s < LANE_DIMS; s++) out[s][g] *= rescale;                                   \
    }

// Words are loaded a stage before they are used, so that the wait for memory is spent on products.
#define LOAD_KEYS(to, index, unit)                                                                           \
    UNROLLED for (int w = 0; w < KEY_BITS; w++) {                                                            \
        const size_t row =                                                                                   \
            ((size_t(head) * num_blocks + min(index, num_blocks - 1)) * KEY_UNITS + (unit)) * KEY_BITS + w;  \
        UNROLLED for (int t = 0; t < 2; t++) to[t][w] = keys[row * BLOCK_TOKENS + t * 32 + lane];            \
    }
#define LOAD_VALUES(to, unit)                                                                                \
    UNROLLED for (int w = 0; w < VALUE_BITS; w++) {                                                          \
        const size_t row = (block * 2 + (unit)) * VALUE_BITS + w;                                            \
        UNROLLED for (int s = 0; s < LANE_DIMS; s++)                                                         \
            to[s][w] = values[row * D + min(s * 32 + lane, D - 1)];                                          \
    }
#define COPY_WORDS(to, from, rows, bits)                                                                     \
    UNROLLED for (int w = 0; w < (bits); w++) {                                                              \
        UNROLLED for (int i = 0; i < (rows); i++) to[i][w] = from[i][w];                                     \
    }

uint next_keys[2][KEY_BITS], next_values[LANE_DIMS][VALUE_BITS];
LOAD_KEYS(next_keys, split, 0)
for (int index = split; index < num_blocks; index += splits) {
    const size_t block = size_t(head) * num_blocks + index;
    half mean[LANE_DIMS], key_scale[2], value_scale[2];
    UNROLLED for (int s = 0; s < LANE_DIMS; s++) mean[s] = means[block * D + min(s * 32 + lane, D - 1)];
    UNROLLED for (int t = 0; t < 2; t++) {
        key_scale[t] = key_scales[block * BLOCK_TOKENS + t * 32 + lane];
        value_scale[t] = value_scales[block * BLOCK_TOKENS + t * 32 + lane];
    }
    LOAD_VALUES(next_values, 0)

    float scores[2][G];
    UNROLLED for (int g = 0; g < G; g++) scores[0][g] = scores[1][g] = 0.0f;
    ROLLED for (int unit = 0; unit < KEY_UNITS; unit++) {
        uint words[2][KEY_BITS < 3 ? 3 : KEY_BITS];
        COPY_WORDS(words, next_keys, 2, KEY_BITS)
        const bool is_last = unit == KEY_UNITS - 1;
        LOAD_KEYS(next_keys, is_last ? index + splits : index, is_last ? 0 : unit + 1)
        UNROLLED for (int r = 0; r < UNIT_CODES; r++) {
            const float4 factors = shared_queries[unit * UNIT_CODES + r];
            UNROLLED for (int t = 0; t < 2; t++) {
                const float level = LEVEL(words[t], r, KEY_BITS, key_level);
                UNROLLED for (int g = 0; g < G; g++) scores[t][g] = fma(factors[g], level, scores[t][g]);
            }
        }
    }

    float4 low_weights = float4(0.0f), high_weights = float4(0.0f);
    UNROLLED for (int g = 0; g < G; g++) {
        float base = 0.0f;
        UNROLLED for (int s = 0; s < LANE_DIMS; s++) base = fma(own_queries[s][g], float(mean[s]), base);
        base = simd_sum(base);
        const float a =
            index == 0 && lane < SINK_TOKENS ? MASKED : fma(scores[0][g], float(key_scale[0]), base);
        const float b = fma(scores[1][g], float(key_scale[1]), base), highest = simd_max(max(a, b));
        RAISE_PEAK(g, highest)
        const float weight_a = fast::exp2(a - peak[g]), weight_b = fast::exp2(b - peak[g]);
        total[g] += weight_a + weight_b;
        low_weights[g] = weight_a * float(value_scale[0]);
        high_weights[g] = weight_b * float(value_scale[1]);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup); // Every lane has finished with the last block's weights.
    weights[lane] = low_weights;
    weights[32 + lane] = high_weights;
    simdgroup_barrier(mem_flags::mem_threadgroup);

    ROLLED for (int unit = 0; unit < 2; unit++) {
        uint words[LANE_DIMS][VALUE_BITS < 3 ? 3 : VALUE_BITS];
        COPY_WORDS(words, next_values, LANE_DIMS, VALUE_BITS)
        if (unit == 0) {
            LOAD_VALUES(next_values, 1)
        }
        UNROLLED for (int r = 0; r < UNIT_CODES; r++) {
            const float4 factors = weights[unit * UNIT_CODES + r];
            UNROLLED for (int s = 0; s < LANE_DIMS; s++) {
                const float level = LEVEL(words[s], r, VALUE_BITS, value_level);
                UNROLLED for (int g = 0; g < G; g++) out[s][g] = fma(factors[g], level, out[s][g]);
            }
        }
    }
}

// Unpacked tokens are assigned from the last split back, since those splits have one block fewer.
for (int token = splits - 1 - split; token < num_plain; token += splits) {
    float key[LANE_DIMS], value[LANE_DIMS];
    UNROLLED for (int s = 0; s < LANE_DIMS; s++) {
        const int at = (head * num_plain + token) * D + min(s * 32 + lane, D - 1);
        key[s] = float(plain_keys[at]);
        value[s] = float(plain_values[at]);
    }
    UNROLLED for (int g = 0; g < G; g++) {
        float score = 0.0f;
        UNROLLED for (int s = 0; s < LANE_DIMS; s++) score = fma(own_queries[s][g], key[s], score);
        score = simd_sum(score);
        RAISE_PEAK(g, score)
        const float weight = fast::exp2(score - peak[g]);
        total[g] += lane == 0 ? weight : 0.0f;
        UNROLLED for (int s = 0; s < LANE_DIMS; s++) out[s][g] = fma(weight, value[s], out[s][g]);
    }
}

UNROLLED for (int g = 0; g < G; g++) {
    const float row_total = simd_sum(total[g]);
    const size_t part = size_t(head * num_queries + first + g) * splits + split;
    if (first + g < num_queries) {
        UNROLLED for (int s = 0; s < LANE_DIMS; s++) {
            if (s * 32 + lane < D)
                sums[part * D + s * 32 + lane] = out[s][g];
        }
        if (lane == 0) {
            peaks[part] = peak[g];
            totals[part] = row_total;
        }
    }
}
