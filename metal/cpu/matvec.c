/* Linear layers in decoding: each weight is used once, straight from where it is mapped. */
#include "linear.h"
#include "pool.h"

#define TASKS_PER_THREAD 2
#define PREFETCH_BYTES 4096 /* The hardware's prefetcher stops at the end of each page. */

/* One output, short of its offsets. `bits` and `group` are constants wherever this is inlined. */
INLINE Floats dot(const uint8_t *codes, const float *scales, const int16_t *x, int groups, int bits,
                  int group) {
    Floats total = {0};
    for (int g = 0; g < groups; g++, codes += group * bits / 8, x += group) {
        Ints sum = {0};
        for (int line = 0; line < group * bits / 8; line += 64)
            __builtin_prefetch(codes + line + PREFETCH_BYTES);
        UNROLLED for (int i = 0; i < group; i += 2 * LANES) {
            sum = dot_pairs(sum, load_codes(codes, i, bits), load_ints(x + i));
        }
        total += to_floats(sum) * scales[g];
    }
    return total;
}

INLINE float dot_floats(const float *a, const float *b, int count) {
    Floats sums = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        sums += load(a + i) * load(b + i);
    float sum = sum_lanes(sums);
    for (; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* LANES outputs from `first` on, for every row. */
INLINE void multiply_outputs(const Product *product, float *scratch, int first, int bits, int group) {
    const Matrix *matrix = product->matrix;
    const Operand *x = product->x;
    int groups = matrix->inputs / group, count = min_int(LANES, matrix->outputs - first);
    float *scales = scratch, *offsets = scratch + LANES * groups;
    for (int i = 0; i < LANES * groups; i += 32) {
        __builtin_prefetch(matrix->scales + (size_t)(first + 2 * LANES) * groups + i);
        __builtin_prefetch(matrix->offsets + (size_t)(first + 2 * LANES) * groups + i);
    }
    widen_halves(scales, matrix->scales + (size_t)first * groups, count * groups);
    widen_halves(offsets, matrix->offsets + (size_t)first * groups, count * groups);
    for (int row = 0; row < x->rows; row++) {
        float sums[LANES] = {0};
        for (int i = 0; i < count; i++) {
            const uint8_t *codes = matrix->codes + (size_t)(first + i) * matrix->inputs * bits / 8;
            Floats scaled =
                dot(codes, scales + i * groups, x->codes + row * matrix->inputs, groups, bits, group);
            sums[i] = sum_lanes(scaled) + dot_floats(offsets + i * groups, x->sums + row * groups, groups);
        }
        finish_outputs(product, load(sums), row, first);
    }
}

INLINE void multiply_by_width(const Product *product, float *scratch, int first, int bits) {
    switch (product->matrix->group) {
    case 32:
        multiply_outputs(product, scratch, first, bits, 32);
        break;
    case 64:
        multiply_outputs(product, scratch, first, bits, 64);
        break;
    default:
        multiply_outputs(product, scratch, first, bits, 128);
    }
}

/* A few long runs, since memory streams best that way. */
static int outputs_per_task(const Matrix *matrix) {
    return divide_up(matrix->outputs, LANES * TASKS_PER_THREAD * pool_size()) * LANES;
}

static void multiply_run(const void *job, int index, int thread) {
    const Product *product = job;
    float *scratch = (float *)(product->x->scratch + thread * product->x->scratch_size);
    int run = outputs_per_task(product->matrix);
    for (int first = index * run; first < min_int((index + 1) * run, product->matrix->outputs);
         first += LANES) {
        if (product->matrix->bits == 8)
            multiply_by_width(product, scratch, first, 8);
        else
            multiply_by_width(product, scratch, first, 4);
    }
}

void multiply_few_rows(const Product *product) {
    pool_run(multiply_run, product, divide_up(product->matrix->outputs, outputs_per_task(product->matrix)));
}
