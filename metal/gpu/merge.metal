// Joins the splits of attend.metal. A threadgroup takes 32 dimensions of one query, and its simdgroups divide
// the splits among them.
//
// Template: D, SIMDGROUPS.

const int lane = int(thread_index_in_simdgroup), group = int(simdgroup_index_in_threadgroup);
const int query = int(threadgroup_position_in_grid.y), splits = sums_shape[1];
const int d = int(threadgroup_position_in_grid.x) * 32 + lane;
const size_t first = size_t(query) * splits;

threadgroup float gathered[SIMDGROUPS * 32];

float peak = MASKED, total = 0.0f, sum = 0.0f;
for (int split = lane; split < splits; split += 32)
    peak = max(peak, peaks[first + split]);
peak = simd_max(peak);
for (int split = lane; split < splits; split += 32)
    total = fma(fast::exp2(peaks[first + split] - peak), totals[first + split], total);
total = simd_sum(total);
_Pragma("unroll 8") for (int split = group; split < splits; split += SIMDGROUPS) {
    sum = fma(fast::exp2(peaks[first + split] - peak), sums[(first + split) * D + min(d, D - 1)], sum);
}
gathered[group * 32 + lane] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);

if (group == 0 && d < D) {
    for (int other = 1; other < SIMDGROUPS; other++)
        sum += gathered[other * 32 + lane];
    out[query * D + d] = sum / total;
}
