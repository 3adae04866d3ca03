/* The vector operations that the kernels are written in: the only file that knows an instruction set.
 *
 * Plain arithmetic uses the compiler's vector types, so the portable build also gets whatever 128-bit
 * unit its target always has. */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512VNNI__) && !(defined(MAX_LANES) && MAX_LANES < 16)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES > 4
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(PORTABLE)
#define NEON
#include <arm_neon.h>
#endif

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define UNROLLED _Pragma("GCC unroll 16")

typedef uint16_t half; /* The bits of an IEEE 754 binary16. */
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));

INLINE Floats load(const float *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, Floats v) {
    memcpy(to, &v, sizeof v);
}

INLINE Ints load_ints(const void *from) {
    Ints v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store_ints(void *to, Ints v) {
    memcpy(to, &v, sizeof v);
}

INLINE Floats splat(float x) {
    return x - (Floats){0};
}

/* Two neighbouring 16-bit numbers, in every lane. */
INLINE Ints splat_pair(const int16_t *from) {
    int32_t pair;
    memcpy(&pair, from, sizeof pair);
    return pair + (Ints){0};
}

INLINE Floats to_floats(Ints v) {
    return __builtin_convertvector(v, Floats);
}

/* For sums that are meaningless once an input is not finite, and may then overflow. */
INLINE Ints add_wrapping(Ints a, Ints b) {
    return (Ints)((Words)a + (Words)b);
}

/* Rounds to the nearest whole number, for |v| < 2^22: this sum has no room for a fraction. */
INLINE Ints round_to_ints(Floats v) {
    const Floats shift = splat(0x1.8p23f);
    return (Ints)((Words)(v + shift) - (Words)shift);
}

/* Each variant defines:
 *   maximum(a, b), sum_lanes(v)
 *   load_halves(from), store_halves(to, v)   LANES finite numbers
 *   load_bytes(from)                         LANES bytes, one to a lane
 *   load_byte_pairs(from)                    2 * LANES bytes, widened to 16 bits each
 *   dot_pairs(sum, a, b)                     adds the two products of each lane's 16-bit halves
 *   pair_products(a, b)                      the same with no sum; up to 8 lanes
 *   load_table(from), look_up_bytes(t, v)    16 bytes, and each byte of v looked up in them; up to 8 lanes
 *   relax()                                  a hint inside a spin loop */
#if LANES == 16

INLINE Floats maximum(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE float sum_lanes(Floats v) {
    return _mm512_reduce_add_ps(v);
}

INLINE Floats load_halves(const half *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_halves(half *to, Floats v) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const uint8_t *from) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE Ints load_byte_pairs(const uint8_t *from) {
    return (Ints)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

/* In assembly, because GCC wraps the intrinsic in copies of `sum` that spill a full register tile. */
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#elif LANES == 8

INLINE Floats maximum(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE float sum_lanes(Floats v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE Floats load_halves(const half *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_halves(half *to, Floats v) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const uint8_t *from) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

INLINE Ints load_byte_pairs(const uint8_t *from) {
    return (Ints)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)from));
}

/* In assembly, so that a register tile needs one spare register, and not one for every product. */
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    Ints products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
}

INLINE Ints pair_products(Ints a, Ints b) {
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE Ints load_table(const uint8_t *from) {
    return (Ints)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)from));
}

INLINE Ints look_up_bytes(Ints table, Ints v) {
    return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)v);
}

#elif defined(NEON)

INLINE Ints load_table(const uint8_t *from) {
    return load_ints(from);
}

INLINE Ints look_up_bytes(Ints table, Ints v) {
    return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)v);
}

INLINE Floats maximum(Floats a, Floats b) {
    return vmaxq_f32(a, b);
}

INLINE float sum_lanes(Floats v) {
    return vaddvq_f32(v);
}

INLINE Floats load_halves(const half *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_halves(half *to, Floats v) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

INLINE Ints load_bytes(const uint8_t *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

INLINE Ints load_byte_pairs(const uint8_t *from) {
    return (Ints)vmovl_u8(vld1_u8(from));
}

INLINE Ints pair_products(Ints a, Ints b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

/* NEON has no instruction for pairs, but with the halves separated it has one that multiplies and adds. In a
 * register tile each vector is separated once and used many times. */
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return vmlal_s16(vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

#else

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

INLINE Ints load_table(const uint8_t *from) {
    return load_ints(from);
}

/* Inlined into every unrolled loop, this would take the compiler minutes. */
static __attribute__((noinline, unused)) Ints look_up_bytes(Ints table, Ints v) {
    Bytes found = {0};
    for (int i = 0; i < 4 * LANES; i++)
        found[i] = ((Bytes)table)[((Bytes)v)[i]];
    return (Ints)found;
}

INLINE Floats maximum(Floats a, Floats b) {
    Ints greater = a > b;
    return (Floats)(((Ints)a & greater) | ((Ints)b & ~greater));
}

INLINE float sum_lanes(Floats v) {
    return (v[0] + v[1]) + (v[2] + v[3]);
}

/* A half's exponent and fraction, moved into a float's, make a number 2^112 times too small. */
INLINE Floats load_halves(const half *from) {
    Words bits = {from[0], from[1], from[2], from[3]};
    return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE void store_halves(half *to, Floats v) {
    Words bits = (Words)(v * 0x1p-112f) + 0x1000;
    Words halves = (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
    for (int i = 0; i < LANES; i++)
        to[i] = (half)halves[i];
}

INLINE Ints load_bytes(const uint8_t *from) {
    return (Ints){from[0], from[1], from[2], from[3]};
}

INLINE Ints load_byte_pairs(const uint8_t *from) {
    uint16_t wide[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++)
        wide[i] = from[i];
    return load_ints(wide);
}

INLINE Ints pair_products(Ints a, Ints b) {
    Ints low = ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16);
    return low + (a >> 16) * (b >> 16);
}

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return sum + pair_products(a, b);
}

#endif

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Reads eight rows of eight 32-bit words and writes them as columns. Strides count words. */
INLINE void transpose_8x8(const int32_t *from, int from_stride, int32_t *to, int to_stride) {
#if LANES > 4
    for (int column = 0; column < 8; column += 4) {
        __m256 rows[4];
        for (int i = 0; i < 4; i++)
            rows[i] = _mm256_loadu2_m128((const float *)from + (i + 4) * from_stride + column,
                                         (const float *)from + i * from_stride + column);
        __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        float *out = (float *)to + column * to_stride;
        _mm256_storeu_ps(out, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(out + to_stride, _mm256_shuffle_ps(a, b, 0xee));
        _mm256_storeu_ps(out + 2 * to_stride, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(out + 3 * to_stride, _mm256_shuffle_ps(c, d, 0xee));
    }
#else
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            to[column * to_stride + row] = from[row * from_stride + column];
#endif
}
