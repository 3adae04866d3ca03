/* Linear layers in prefill and in the vision encoder.
 *
 * A task unpacks the weights of a few outputs into a panel that stays in cache, with one output in each
 * lane, and then sweeps all the rows past it, one register tile at a time. */
#include "linear.h"
#include "pool.h"

#define TILE_ROWS 6
#define TILE_VECTORS (LANES == 16 ? 4 : 2) /* With TILE_ROWS, as many sums as the registers hold. */
#define PANEL_OUTPUTS (TILE_VECTORS * LANES)

typedef struct {
    int32_t *pairs;          /* [inputs / 2][PANEL_OUTPUTS]: two neighbouring codes in each word */
    float *scales, *offsets; /* [groups][PANEL_OUTPUTS] */
    float *spare;            /* [groups] */
} Panel;

size_t panel_size(int inputs) {
    return (size_t)(inputs / 2 + 3 * inputs / MIN_GROUP) * PANEL_OUTPUTS * sizeof(float);
}

/* Outputs past the matrix's last repeat it, and are dropped when the tile is finished. */
INLINE size_t output_or_last(const Matrix *matrix, int output) {
    return min_int(output, matrix->outputs - 1);
}

INLINE void unpack_codes(const Panel *panel, const Matrix *matrix, int first, int bits) {
    enum { PAIRS = MIN_GROUP / 2 };
    for (int column = 0; column < PANEL_OUTPUTS; column += 8) {
        for (int input = 0; input < matrix->inputs; input += MIN_GROUP) {
            _Alignas(64) int32_t block[8][PAIRS];
            for (int i = 0; i < 8; i++) {
                size_t start = output_or_last(matrix, first + column + i) * matrix->inputs + input;
                __builtin_prefetch(matrix->codes + (start + 8 * (size_t)matrix->inputs) * bits / 8);
                for (int pair = 0; pair < PAIRS; pair += LANES)
                    store_ints(&block[i][pair], load_codes(matrix->codes, start + 2 * pair, bits));
            }
            for (int pair = 0; pair < PAIRS; pair += 8)
                transpose_8x8(&block[0][pair], PAIRS,
                              panel->pairs + (input / 2 + pair) * PANEL_OUTPUTS + column, PANEL_OUTPUTS);
        }
    }
}

static void unpack_scales(float *to, float *spare, const char *from, const Matrix *matrix, int first) {
    int groups = matrix->inputs / matrix->group;
    for (int column = 0; column < PANEL_OUTPUTS; column++) {
        widen(spare, matrix, from, output_or_last(matrix, first + column) * groups, groups);
        for (int g = 0; g < groups; g++)
            to[g * PANEL_OUTPUTS + column] = spare[g];
    }
}

static Panel unpack(void *scratch, const Matrix *matrix, int first) {
    int groups = matrix->inputs / matrix->group;
    float *scales = (float *)scratch + matrix->inputs / 2 * PANEL_OUTPUTS;
    Panel panel = {scratch, scales, scales + groups * PANEL_OUTPUTS, scales + 2 * groups * PANEL_OUTPUTS};
    if (matrix->bits == 8)
        unpack_codes(&panel, matrix, first, 8);
    else
        unpack_codes(&panel, matrix, first, 4);
    unpack_scales(panel.scales, panel.spare, matrix->scales, matrix, first);
    unpack_scales(panel.offsets, panel.spare, matrix->offsets, matrix, first);
    return panel;
}

/* Adds group g to the tile. Its integer sums cannot overflow: 128 * 255 * 32767 < 2^31. */
INLINE void add_group(Floats tile[TILE_ROWS][TILE_VECTORS], const Panel *panel, const int16_t *const *codes,
                      const float *const *code_sums, int g, int group) {
    Ints sums[TILE_ROWS][TILE_VECTORS] = {0};
    _Pragma("GCC unroll 2") for (size_t input = g * group; input < (size_t)(g + 1) * group; input += 2) {
        Ints weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            weights[v] = load_ints(panel->pairs + input * (PANEL_OUTPUTS / 2) + v * LANES);
        }
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            Ints pair = splat_pair(codes[r] + input);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                sums[r][v] = dot_pairs(sums[r][v], weights[v], pair);
            }
        }
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        Floats scale = load(panel->scales + g * PANEL_OUTPUTS + v * LANES);
        Floats offset = load(panel->offsets + g * PANEL_OUTPUTS + v * LANES);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            tile[r][v] = tile[r][v] + offset * code_sums[r][g] + scale * to_floats(sums[r][v]);
        }
    }
}

static void multiply_tile(const Product *product, const Panel *panel, int first_row, int first_output) {
    const Operand *x = product->x;
    int inputs = product->matrix->inputs, group = product->matrix->group;
    const int16_t *codes[TILE_ROWS];
    const float *code_sums[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) {
        size_t row = min_int(first_row + r, x->rows - 1);
        codes[r] = x->codes + row * inputs;
        code_sums[r] = x->sums + row * (inputs / group);
        for (int v = 0; v < TILE_VECTORS; v++)
            __builtin_prefetch(product->y + row * product->matrix->outputs + first_output + v * LANES, 1);
    }
    Floats tile[TILE_ROWS][TILE_VECTORS] = {0};
    for (int g = 0; g < inputs / group; g++)
        add_group(tile, panel, codes, code_sums, g, group);
    for (int r = 0; r < min_int(TILE_ROWS, x->rows - first_row); r++)
        for (int v = 0; v < TILE_VECTORS; v++)
            store_outputs(product, tile[r][v], first_row + r, first_output + v * LANES);
}

static void multiply_panel(const void *job, int index, int thread) {
    const Product *product = job;
    int first = index * PANEL_OUTPUTS;
    Panel panel = unpack(product->x->scratch + thread * product->x->scratch_size, product->matrix, first);
    for (int row = 0; row < product->x->rows; row += TILE_ROWS)
        multiply_tile(product, &panel, row, first);
}

void multiply_many_rows(const Product *product) {
    pool_run(multiply_panel, product, divide_up(product->matrix->outputs, PANEL_OUTPUTS));
}
