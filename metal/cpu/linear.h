/* Quantized linear layers.
 *
 * Inputs are rounded to 16 bits with one scale a row, and multiplied with the weights' codes as integers.
 * That leaves room for the outliers that transformers have in a few channels. On AVX2, 8-bit inputs would
 * be little quicker with 8-bit weights, since their instruction saturates. */
#pragma once

#include "arena.h"
#include "kernels.h"
#include "maths.h"

#define MIN_GROUP 32
#define FEW_ROWS 4 /* Up to here, unpacking the weights into panels costs more than it saves. */

/* Rows, rounded once for any number of matrices that have the same inputs and group. */
typedef struct {
    int16_t *codes;  /* [rows][inputs] */
    float *scales;   /* [rows] */
    float *sums;     /* [rows][inputs / group]: the codes of each group, which the offsets multiply */
    int16_t *planes; /* For few rows: `codes` and `sums` again, as matvec.c arranges them. */
    float *padded_sums;
    char *scratch; /* scratch_size for each thread */
    size_t scratch_size;
    int rows;
} Operand;

/* What becomes of each product p, at its place y. */
typedef enum {
    STORE,      /* y = p */
    ADD,        /* y += p */
    STORE_GELU, /* y = gelu(p) */
    GATE,       /* y = silu(y) * p */
    GELU_GATE,  /* y = gelu(y) * p */
} Finish;

typedef struct {
    const Matrix *matrix;
    const Operand *x;
    float *y;
    Finish finish;
} Product;

Operand operand_allocate(Arena *arena, int rows, int most_inputs);

/* Normalizes x (unless `norm` is NULL) and rounds it, ready for matrices like `matrix`. */
void operand_fill(Operand *operand, const float *x, const Norm *norm, const Matrix *matrix);

/* Products of one operand. Each may finish on what an earlier one of as many outputs has stored. */
void multiply(const Product *products, int count);

/* `hidden` is scratch, and y may be x. */
void run_mlp(Operand *operand, const Mlp *mlp, const float *x, const Norm *norm, float *hidden, float *y,
             Finish finish);

/* The two halves of `multiply`: one is bound by memory, the other by arithmetic. */
void multiply_few_rows(const Product *products, int count); /* Their weights have one width. */
void multiply_many_rows(const Product *product);
size_t panel_size(int inputs);

/* Codes `index` onwards, 2 * LANES of them, as 16-bit numbers in order. */
INLINE Ints load_codes(const uint8_t *codes, size_t index, int bits) {
    if (bits == 8)
        return load_byte_pairs(codes + index);
    Ints bytes = load_bytes(codes + index / 2);
    return (bytes | bytes << 12) & 0x000f000f;
}

INLINE void widen_halves(float *to, const half *from, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store(to + i, load_halves(from + i));
    if (i < count) {
        half rest[LANES] = {0};
        memcpy(rest, from + i, (count - i) * sizeof(half));
        Floats wide = load_halves(rest);
        memcpy(to + i, &wide, (count - i) * sizeof(float));
    }
}

INLINE size_t number_bytes(const Matrix *matrix) {
    return matrix->number == FLOAT32 ? 4 : 2;
}

/* `count` of a matrix's scales or offsets, from `index` on. */
INLINE void widen(float *restrict to, const Matrix *matrix, const char *numbers, size_t index, int count) {
    if (matrix->number == FLOAT16) {
        widen_halves(to, (const half *)numbers + index, count);
    } else if (matrix->number == FLOAT32) {
        memcpy(to, (const float *)numbers + index, count * sizeof(float));
    } else {
        for (int i = 0; i < count; i++)
            memcpy(to + i, &(uint32_t){(uint32_t)((const uint16_t *)numbers)[index + i] << 16},
                   sizeof(float));
    }
}

INLINE Floats finished(Floats p, const float *y, Finish finish) {
    switch (finish) {
    case ADD:
        return load(y) + p;
    case STORE_GELU:
        return gelu(p);
    case GATE:
        return silu(load(y)) * p;
    case GELU_GATE:
        return gelu(load(y)) * p;
    default:
        return p;
    }
}

/* Scales the raw sums of one row's outputs from `first` on, and puts them in their place. */
INLINE void finish_outputs(const Product *product, Floats sums, int row, int first) {
    const Matrix *matrix = product->matrix;
    float *y = product->y + (size_t)row * matrix->outputs + first;
    Floats p = sums * product->x->scales[row];
    int count = matrix->outputs - first;
    if (count >= LANES) {
        store(y, finished((matrix->bias ? p + load(matrix->bias + first) : p) * matrix->gain, y,
                          product->finish));
    } else if (count > 0) {
        float bias[LANES] = {0}, before[LANES] = {0};
        if (matrix->bias)
            memcpy(bias, matrix->bias + first, count * sizeof(float));
        memcpy(before, y, count * sizeof(float));
        p = finished((p + load(bias)) * matrix->gain, before, product->finish);
        memcpy(y, &p, count * sizeof(float));
    }
}
