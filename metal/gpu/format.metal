// Shared by the kernels: the format that metal/codec.py describes.

#define BLOCK_TOKENS 64
#define SINK_TOKENS 4
#define UNIT_CODES 32
#define MASKED (-1e30f)
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Whether code r of a unit is made of the words' spare top bits.
#define IS_SPREAD(r, bits) ((bits) == 3 && (r) >= 30)
#define WORD_OF(r, bits) ((r) / 2 / (16 / (bits)))
#define SHIFT_OF(r, bits) ((r) / 2 % (16 / (bits)) * (bits) + (r) % 2 * 16)
#define TOP_OF(r) (15 + (r) % 2 * 16)
