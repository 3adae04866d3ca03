// Packs one head's block of rotated keys and values: mean, lengths, codes, scales and words, in one launch.
// A threadgroup has a thread for each token.
//
// Template: D, KEY_BITS, VALUE_BITS. `bounds` and `levels` hold 256 numbers for keys, then 256 for values.

constexpr int KEY_UNITS = (D + UNIT_CODES - 1) / UNIT_CODES;
const int token = int(thread_index_in_threadgroup);
const size_t block = threadgroup_position_in_grid.x, start = block * BLOCK_TOKENS * D;

threadgroup float mean[D];
threadgroup float value_norms[BLOCK_TOKENS];

// Declares `code`: the number of bounds that x exceeds.
#define FIND_CODE(x, norm, bits, table)                                                                      \
    uint code = 0;                                                                                           \
    for (uint step = 1u << ((bits)-1); step > 0; step /= 2)                                                  \
        code += (x) > bounds[(table) + code + step - 1] * (norm) ? step : 0u;

#define PUT_CODE(words, r, bits)                                                                             \
    if (IS_SPREAD(r, bits)) {                                                                                \
        for (int bit = 0; bit < (bits); bit++)                                                               \
            words[bit] |= (code >> bit & 1u) << TOP_OF(r);                                                   \
    } else {                                                                                                 \
        words[WORD_OF(r, bits)] |= code << SHIFT_OF(r, bits);                                                \
    }

for (int d = token; d < D; d += BLOCK_TOKENS) {
    float sum = 0.0f;
    for (int t = 0; t < BLOCK_TOKENS; t++)
        sum += float(plain_keys[start + t * D + d]);
    const half rounded = half(sum / BLOCK_TOKENS);
    means[block * D + d] = rounded;
    mean[d] = float(rounded);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float key_norm = 0.0f, value_norm = 0.0f, key_levels = 0.0f, value_levels = 0.0f;
for (int d = 0; d < D; d++) {
    const float key = float(plain_keys[start + token * D + d]) - mean[d];
    const float value = float(plain_values[start + token * D + d]);
    key_norm = fma(key, key, key_norm);
    value_norm = fma(value, value, value_norm);
}
key_norm = sqrt(key_norm);
value_norms[token] = value_norm = sqrt(value_norm);

for (int unit = 0; unit < KEY_UNITS; unit++) {
    uint words[KEY_BITS] = {};
    for (int r = 0, d = unit * UNIT_CODES; r < UNIT_CODES && d < D; r++, d++) {
        const float key = float(plain_keys[start + token * D + d]) - mean[d];
        FIND_CODE(key, key_norm, KEY_BITS, 0)
        PUT_CODE(words, r, KEY_BITS)
        key_levels = fma(levels[code], levels[code], key_levels);
    }
    for (int w = 0; w < KEY_BITS; w++)
        keys[((block * KEY_UNITS + unit) * KEY_BITS + w) * BLOCK_TOKENS + token] = words[w];
}
for (int d = 0; d < D; d++) {
    const float value = float(plain_values[start + token * D + d]);
    FIND_CODE(value, value_norm, VALUE_BITS, 256)
    value_levels = fma(levels[256 + code], levels[256 + code], value_levels);
}
key_scales[block * BLOCK_TOKENS + token] = half(min(key_norm / sqrt(key_levels), 65504.0f));
value_scales[block * BLOCK_TOKENS + token] = half(min(value_norm / sqrt(value_levels), 65504.0f));
threadgroup_barrier(mem_flags::mem_threadgroup);

// A word of values spans tokens, so here each thread takes dimensions instead, and finds the codes again.
for (int d = token; d < D; d += BLOCK_TOKENS) {
    for (int unit = 0; unit < BLOCK_TOKENS / UNIT_CODES; unit++) {
        uint words[VALUE_BITS] = {};
        for (int r = 0, t = unit * UNIT_CODES; r < UNIT_CODES; r++, t++) {
            const float value = float(plain_values[start + t * D + d]);
            FIND_CODE(value, value_norms[t], VALUE_BITS, 256)
            PUT_CODE(words, r, VALUE_BITS)
        }
        for (int w = 0; w < VALUE_BITS; w++)
            values[((block * 2 + unit) * VALUE_BITS + w) * D + d] = words[w];
    }
}
