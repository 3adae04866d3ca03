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

/* Input rows, quantized once for any number of matrices that have the same inputs and group. */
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

/* How each product p is combined with its output y. */
typedef enum {
    STORE,      /* y = p */
    ADD,        /* y += p */
    STORE_GELU, /* y = gelu(p) */
    GATE,       /* y = silu(y) * p */
    GELU_GATE,  /* y = gelu(y) * p */
} Epilogue;

typedef struct {
    const Matrix *matrix;
    const Operand *x;
    float *y;
    Epilogue epilogue;
} Product;

Operand operand_allocate(Arena *arena, int rows, int max_inputs);

/* Normalizes x (unless `norm` is NULL) and quantizes it, ready for matrices like `matrix`. */
void operand_fill(Operand *operand, const float *x, const Norm *norm, const Matrix *matrix);

/* Computes products of one operand. An epilogue may read what an earlier product of its size stored. */
void multiply(const Product *products, int count);

/* Runs an MLP. `hidden` is scratch memory, and y may be x. */
void run_mlp(Operand *operand, const Mlp *mlp, const float *x, const Norm *norm, float *hidden, float *y,
             Epilogue epilogue);

/* The two halves of `multiply`: one is bound by memory, the other by arithmetic. */
void multiply_few_rows(const Product *products, int count); /* Their weights have one width. */
void multiply_many_rows(const Product *product);
size_t panel_size(int inputs);

/* Loads 2 * LANES codes from `index` on, as 16-bit numbers in order. */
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

INLINE size_t scale_bytes(const Matrix *matrix) {
    return matrix->scale_type == FLOAT32 ? 4 : 2;
}

/* Converts `count` of a matrix's scales or offsets to fp32, from `index` on. */
INLINE void widen(float *restrict to, const Matrix *matrix, const char *numbers, size_t index, int count) {
    if (matrix->scale_type == FLOAT16) {
        widen_halves(to, (const half *)numbers + index, count);
    } else if (matrix->scale_type == FLOAT32) {
        memcpy(to, (const float *)numbers + index, count * sizeof(float));
    } else {
        for (int i = 0; i < count; i++)
            memcpy(to + i, &(uint32_t){(uint32_t)((const uint16_t *)numbers)[index + i] << 16},
                   sizeof(float));
    }
}

INLINE Floats apply_epilogue(Floats p, const float *y, Epilogue epilogue) {
    switch (epilogue) {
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

/* Scales the raw sums of one row's outputs from `first` on, and stores them. */
INLINE void store_outputs(const Product *product, Floats sums, int row, int first) {
    const Matrix *matrix = product->matrix;
    float *y = product->y + (size_t)row * matrix->outputs + first;
    Floats p = sums * product->x->scales[row];
    int count = matrix->outputs - first;
    if (count >= LANES) {
        store(y, apply_epilogue((matrix->bias ? p + load(matrix->bias + first) : p) * matrix->gain, y,
                                product->epilogue));
    } else if (count > 0) {
        float bias[LANES] = {0}, before[LANES] = {0};
        if (matrix->bias)
            memcpy(bias, matrix->bias + first, count * sizeof(float));
        memcpy(before, y, count * sizeof(float));
        p = apply_epilogue((p + load(bias)) * matrix->gain, before, product->epilogue);
        memcpy(y, &p, count * sizeof(float));
    }
}
