/* Prepares the inputs of linear layers, and chooses how to multiply them. */
#include "linear.h"

#include <math.h>

#include "pool.h"

#define ROWS_PER_TASK 8

typedef struct {
    const Operand *operand;
    const float *x;
    const Norm *norm;
    const Matrix *matrix;
} FillJob;

Operand operand_allocate(Arena *arena, int rows, int max_inputs) {
    size_t scratch_size = panel_size(max_inputs); /* The largest thing that any task keeps there. */
    return (Operand){
        .codes = arena_alloc(arena, (size_t)rows * max_inputs, sizeof(int16_t)),
        .scales = arena_alloc(arena, rows, sizeof(float)),
        .sums = arena_alloc(arena, (size_t)rows * max_inputs / MIN_GROUP, sizeof(float)),
        .planes = arena_alloc(arena, FEW_ROWS * max_inputs, sizeof(int16_t)),
        .padded_sums = arena_alloc(arena, FEW_ROWS * (max_inputs / MIN_GROUP + LANES), sizeof(float)),
        .scratch = arena_alloc(arena, pool_size(), scratch_size),
        .scratch_size = scratch_size,
        .rows = rows,
    };
}

static void normalize(float *to, const float *x, const Norm *norm, int width) {
    Floats sum = {0}, squares = {0};
    for (int i = 0; norm->bias && i < width; i += LANES)
        sum += load(x + i);
    float mean = sum_lanes(sum) / width;
    for (int i = 0; i < width; i += LANES)
        squares += (load(x + i) - mean) * (load(x + i) - mean);
    float scale = 1 / sqrtf(sum_lanes(squares) / width + norm->epsilon);
    for (int i = 0; i < width; i += LANES) {
        Floats scaled = (load(x + i) - mean) * scale * load(norm->weight + i);
        store(to + i, norm->bias ? scaled + load(norm->bias + i) : scaled);
    }
}

/* Quantizes a row. Returns its scale, which is NaN if the row is not finite, so that the error shows. */
static float round_row(int16_t *codes, float *sums, const float *x, int width, int group) {
    Floats peaks = {0}, nan_check = {0};
    for (int i = 0; i < width; i += LANES) {
        peaks = maximum(peaks, (Floats)((Ints)load(x + i) & INT32_MAX));
        nan_check += load(x + i) * 0;
    }
    float peak = fmaxf(max_lane(peaks), 1e-30f), inverse = INT16_MAX / peak;
    for (int start = 0; start < width; start += group)
        *sums++ = round_to_shorts(codes + start, x + start, inverse, group);
    return peak / INT16_MAX + sum_lanes(nan_check);
}

static void fill_rows(const void *job, int index, int thread) {
    const FillJob *fill = job;
    const Operand *operand = fill->operand;
    int width = fill->matrix->inputs, group = fill->matrix->group;
    float *normalized = (float *)(operand->scratch + thread * operand->scratch_size);
    for (int row = index * ROWS_PER_TASK; row < min_int((index + 1) * ROWS_PER_TASK, operand->rows); row++) {
        size_t start = (size_t)row * width;
        const float *x = fill->x + start;
        if (fill->norm) {
            normalize(normalized, x, fill->norm, width);
            x = normalized;
        }
        operand->scales[row] =
            round_row(operand->codes + start, operand->sums + start / group, x, width, group);
    }
}

void operand_fill(Operand *operand, const float *x, const Norm *norm, const Matrix *matrix) {
    pool_run(fill_rows, &(FillJob){operand, x, norm, matrix}, divide_up(operand->rows, ROWS_PER_TASK));
}

void multiply(const Product *products, int count) {
    for (int first = 0, end; first < count; first = end) {
        end = first + 1;
        if (products->x->rows > FEW_ROWS) {
            multiply_many_rows(products + first);
            continue;
        }
        while (end < count && products[end].matrix->bits == products[first].matrix->bits)
            end++;
        multiply_few_rows(products + first, end - first);
    }
}

void run_mlp(Operand *operand, const Mlp *mlp, const float *x, const Norm *norm, float *hidden, float *y,
             Epilogue epilogue) {
    operand_fill(operand, x, norm, &mlp->up);
    Product gated[] = {
        {&mlp->gate, operand, hidden, STORE},
        {&mlp->up, operand, hidden, mlp->uses_gelu ? GELU_GATE : GATE},
    };
    if (mlp->gate.codes)
        multiply(gated, 2);
    else
        multiply(&(Product){&mlp->up, operand, hidden, STORE_GELU}, 1);
    operand_fill(operand, hidden, NULL, &mlp->down);
    multiply(&(Product){&mlp->down, operand, y, epilogue}, 1);
}

int gp_linear(const Matrix *matrix, const Norm *norm, const float *x, int rows, float *y) {
    Arena arena = {0};
    Operand operand = operand_allocate(&arena, rows, matrix->inputs);
    if (!arena.failed) {
        operand_fill(&operand, x, norm, matrix);
        multiply(&(Product){matrix, &operand, y, STORE}, 1);
    }
    return arena_free(&arena);
}
