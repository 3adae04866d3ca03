/* Linear layers in decoding: each weight is used once, straight from where it is mapped.
 *
 * Widening codes in order takes shuffles, which would cost more than the products. So a vector of codes is
 * split by masks and shifts into planes (the first code of every 16 bits, the second, and so on), and the
 * inputs are put in that order instead. */

/* This is bound by memory, and a 256-bit vector of codes lies within one group. */
#define MAX_LANES 8

#include "linear.h"
#include "pool.h"

#define TASKS_PER_THREAD 4
#define PREFETCH_BYTES 2048 /* The hardware's prefetcher stops at the end of each page. */
#define VECTOR_BYTES (4 * LANES)
#define VECTOR_SHORTS (2 * LANES)

typedef uint16_t Codes __attribute__((vector_size(VECTOR_BYTES)));

/* Each of these is a constant wherever the functions that take them are inlined. */
typedef struct {
    int bits, group, rows;
} KernelShape;

typedef struct {
    const Product *products;
    int count, tasks;
} Job;

INLINE bool has_planes(int bits, int group) {
    return group * bits / 8 >= VECTOR_BYTES;
}

INLINE int padded(int groups) {
    return divide_up(groups, LANES) * LANES;
}

INLINE void split_inputs(int16_t *restrict to, const int16_t *restrict from, int count, int planes) {
    for (int start = 0; start < count; start += planes * VECTOR_SHORTS)
        for (int plane = 0; plane < planes; plane++)
            for (int i = 0; i < VECTOR_SHORTS; i++)
                to[start + plane * VECTOR_SHORTS + i] = from[start + i * planes + plane];
}

/* Fills the operand's `planes`, and its `padded_sums` with zeros up to a whole vector. */
static void arrange(const Operand *x, const Matrix *matrix) {
    int count = x->rows * matrix->inputs, groups = matrix->inputs / matrix->group;
    if (!has_planes(matrix->bits, matrix->group))
        memcpy(x->planes, x->codes, count * sizeof(int16_t));
    else if (matrix->bits == 8)
        split_inputs(x->planes, x->codes, count, 2);
    else
        split_inputs(x->planes, x->codes, count, 4);
    memset(x->padded_sums, 0, x->rows * padded(groups) * sizeof(float));
    for (int row = 0; row < x->rows; row++)
        memcpy(x->padded_sums + row * padded(groups), x->sums + row * groups, groups * sizeof(float));
}

/* Part `part` of a group's codes, as 16-bit numbers. */
INLINE Ints load_part(const uint8_t *codes, int part, KernelShape shape) {
    if (!has_planes(shape.bits, shape.group))
        return load_codes(codes, part * VECTOR_SHORTS, shape.bits);
    int planes = 16 / shape.bits, plane = part % planes;
    Codes shifted = (Codes)load_ints(codes + part / planes * VECTOR_BYTES) >> (plane * shape.bits);
    return (Ints)(plane == planes - 1 ? shifted : shifted & (uint16_t)((1 << shape.bits) - 1));
}

/* Adds one output, without its offsets, to each row's total. */
INLINE void add_codes(Floats *totals, const uint8_t *codes, const float *scales, const int16_t *const *x,
                      int groups, KernelShape shape) {
    int group_bytes = shape.group * shape.bits / 8;
    for (size_t g = 0; g < (size_t)groups; g++, codes += group_bytes) {
        Ints sums[FEW_ROWS];
        for (int line = 0; line < group_bytes; line += 64)
            __builtin_prefetch(codes + line + PREFETCH_BYTES);
        UNROLLED for (int part = 0; part < shape.group / VECTOR_SHORTS; part++) {
            Ints weights = load_part(codes, part, shape);
            UNROLLED for (int r = 0; r < shape.rows; r++) {
                Ints products =
                    pair_products(weights, load_ints(x[r] + g * shape.group + part * VECTOR_SHORTS));
                sums[r] = part ? sums[r] + products : products;
            }
        }
        UNROLLED for (int r = 0; r < shape.rows; r++) {
            totals[r] += to_floats(sums[r]) * scales[g];
        }
    }
}

/* Computes LANES outputs from `first` on. Rows past the operand's last repeat it, and are dropped. */
INLINE void multiply_outputs(const Product *product, float *scratch, int first, KernelShape shape) {
    const Matrix *matrix = product->matrix;
    const Operand *x = product->x;
    int groups = matrix->inputs / shape.group, count = min_int(LANES, matrix->outputs - first);
    float *scales = scratch, *offsets = scratch + LANES * groups, results[FEW_ROWS][LANES] = {0};
    for (int i = 0; i < LANES * groups; i += 32) {
        __builtin_prefetch(matrix->scales + ((size_t)(first + 2 * LANES) * groups + i) * scale_bytes(matrix));
        __builtin_prefetch(matrix->offsets +
                           ((size_t)(first + 2 * LANES) * groups + i) * scale_bytes(matrix));
    }
    store(offsets + count * groups, splat(0)); /* The last output's last vector reaches into this. */
    widen(scales, matrix, matrix->scales, (size_t)first * groups, count * groups);
    widen(offsets, matrix, matrix->offsets, (size_t)first * groups, count * groups);
    const int16_t *inputs[FEW_ROWS];
    const float *input_sums[FEW_ROWS];
    for (int r = 0; r < shape.rows; r++) {
        inputs[r] = x->planes + min_int(r, x->rows - 1) * matrix->inputs;
        input_sums[r] = x->padded_sums + min_int(r, x->rows - 1) * padded(groups);
    }
    for (int i = 0; i < count; i++) {
        const uint8_t *codes = matrix->codes + (size_t)(first + i) * matrix->inputs * shape.bits / 8;
        Floats totals[FEW_ROWS] = {0};
        add_codes(totals, codes, scales + i * groups, inputs, groups, shape);
        UNROLLED for (int r = 0; r < shape.rows; r++) {
            for (int g = 0; g < groups; g += LANES)
                totals[r] += load(offsets + i * groups + g) * load(input_sums[r] + g);
            results[r][i] = sum_lanes(totals[r]);
        }
    }
    for (int r = 0; r < x->rows; r++)
        store_outputs(product, load(results[r]), r, first);
}

INLINE void by_rows(const Product *product, float *scratch, int first, int bits, int group) {
    if (product->x->rows == 1)
        multiply_outputs(product, scratch, first, (KernelShape){bits, group, 1});
    else if (product->x->rows == 2)
        multiply_outputs(product, scratch, first, (KernelShape){bits, group, 2});
    else
        multiply_outputs(product, scratch, first, (KernelShape){bits, group, FEW_ROWS});
}

INLINE void by_group(const Product *product, float *scratch, int first, int bits) {
    if (product->matrix->group == 32)
        by_rows(product, scratch, first, bits, 32);
    else if (product->matrix->group == 64)
        by_rows(product, scratch, first, bits, 64);
    else
        by_rows(product, scratch, first, bits, 128);
}

static void multiply_run(const Product *product, int thread, int first, int run) {
    float *scratch = (float *)(product->x->scratch + thread * product->x->scratch_size);
    for (int end = min_int(first + run, product->matrix->outputs); first < end; first += LANES) {
        if (product->matrix->bits == 8)
            by_group(product, scratch, first, 8);
        else
            by_group(product, scratch, first, 4);
    }
}

/* A task takes the same outputs of every product, in order, so an epilogue may read an earlier one. */
static void multiply_task(const void *job, int index, int thread) {
    const Job *shared = job;
    for (const Product *product = shared->products; product < shared->products + shared->count; product++) {
        int run = divide_up(product->matrix->outputs, LANES * shared->tasks) * LANES;
        multiply_run(product, thread, index * run, run);
    }
}

void multiply_few_rows(const Product *products, int count) {
    arrange(products->x, products->matrix);
    Job job = {products, count, TASKS_PER_THREAD * pool_size()}; /* Memory streams best in long runs. */
    pool_run(multiply_task, &job, job.tasks);
}
