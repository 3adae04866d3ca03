/* The functions that Python calls. abi.py mirrors these structs, and its callers check every shape
 * beforehand. */
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum { FLOAT16, BFLOAT16, FLOAT32 } ScaleType;

/* A linear layer in MLX's affine layout: weight = scale * code + offset, with one scale and one offset
 * for each `group` inputs of each output. */
typedef struct {
    const uint8_t *codes; /* [outputs][inputs], `bits` each, the low bits first */
    const char *scales;   /* [outputs][inputs / group], each of `scale_type` */
    const char *offsets;  /* likewise; MLX calls them biases */
    const float *bias;    /* [outputs], or NULL */
    int outputs, inputs;
    int bits;  /* 4 or 8 */
    int group; /* 32, 64 or 128 */
    ScaleType scale_type;
    float gain; /* multiplies the outputs */
} Matrix;

/* A layer norm, or with no bias an RMS norm. */
typedef struct {
    const float *weight, *bias;
    float epsilon;
} Norm;

/* Its activation is SiLU, or GELU in the tanh form. With no codes in `gate`, it is GELU of `up`. */
typedef struct {
    Matrix gate, up, down;
    int uses_gelu;
} Mlp;

/* A pre-norm transformer layer. In a stack with experts it has a router, and otherwise an MLP. */
typedef struct {
    Norm attention_norm, mlp_norm;
    Matrix query, key, value, output, router;
    Mlp mlp;
} Layer;

typedef struct {
    int expert, slot;
} ReadyExpert;

/* With no `request`, expert e of layer l is in slot l * count + e. Otherwise see ExpertProvider in
 * experts.py: `request` returns 1, `collect` returns how many it wrote, and either returns -1 if it fails. */
typedef struct {
    Mlp first; /* The first slot. In each of its arrays, the other slots follow it. */
    int count, active;
    int (*request)(int layer, const int *picks, const int *predictions, int rows);
    int (*collect)(ReadyExpert *ready);
} Experts;

/* Layers of one shape. */
typedef struct {
    const Layer *layers;
    int depth;
    int head_size;          /* a multiple of 16, up to MAX_HEAD_SIZE */
    float rope_base;        /* 0 for no rotary positions */
    const Experts *experts; /* or NULL */
} Stack;

#define MAX_HEAD_SIZE 256

#define PAGE_TOKENS 64
#define SINK_TOKENS 4

typedef struct {
    int bits;
    uint8_t steps[256];
    float bounds[255];
} Codebook;

/* See metal/codec.py. With a codec, all queries, keys and values are rotated, packed or not. */
typedef struct {
    int size;
    const float *rotation, *inverse; /* [size][size] */
    Codebook keys, values;
} Codec;

/* Rows that follow `past` earlier tokens. There are enough pages for both, and sequences may share
 * full pages. A page is [depth][key heads][keys, then values][PAGE_TOKENS][head_size], in fp16. */
typedef struct {
    void *const *pages;
    int past, rows;
    int packed;            /* How many of the first pages are packed, as [depth][key heads] blocks. */
    const uint16_t *sinks; /* If any page is packed: an fp16 page of the first SINK_TOKENS tokens. */
} Sequence;

/* Returns 0 for no SIMD, 1 for AVX2 or NEON, 2 for AVX-512 with VNNI. Call it in the portable build. */
EXPORT int gp_cpu_level(void);

/* Grows the pool to `count` threads, the caller's included, and returns how many it has. */
EXPORT int gp_start_threads(int count);

/* The next four return 0, or -1 if memory ran out or experts could not be loaded. */

/* y[rows][outputs] = norm(x[rows][inputs]) * transpose(matrix) + bias. `norm` may be NULL. */
EXPORT int gp_linear(const Matrix *matrix, const Norm *norm, const float *x, int rows, float *y);

/* y[rows][active][width] = x[rows][width] through each of picks[rows][active]. `request` gets the
 * `predictions`. */
EXPORT int gp_experts(const Experts *experts, int layer, const float *x, int rows, const int *picks,
                      const int *predictions, float *y);

/* Sends x[rows][width] through every layer, in place. Every row attends to every other. */
EXPORT int gp_encode(const Stack *stack, float *x, int rows);

/* Likewise for the rows of `count` sequences, which lie one after another in x. A row attends to its
 * sequence up to itself, and is added to its pages. `codecs` has one for each layer, or is NULL. */
EXPORT int gp_decode(const Stack *stack, const Codec *const *codecs, const Sequence *sequences, int count,
                     float *x);

/* Packs or unpacks the first `tokens` of one layer of a page. For gp_pack, `packed` must be zeroed. */
EXPORT void gp_pack(const Codec *codec, uint16_t *plain, void *packed, int heads, int tokens);
EXPORT void gp_unpack(const Codec *codec, uint16_t *plain, void *packed, int heads, int tokens);
