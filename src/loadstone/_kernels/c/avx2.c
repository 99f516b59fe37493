#include "kernels.h"
#ifdef HAS_X86_WIDTHS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define WIDTH 8
#define KERNELS avx2_kernels
#define KERNELS_NAME "avx2"
#include "vectors.h"

INLINE bool any(vint mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
INLINE vfloat greater(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vfloat lesser(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE float greatest(vfloat v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}
INLINE float least(vfloat v) { return -greatest(-v); }

INLINE vfloat load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vint load_u16(const void *from) {
    return (vint)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE vint load_u8(const void *from) { return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vint load_i8(const void *from) { return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE vdouble load_doubles(const float *from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }

INLINE __m128i low_halves(vint v) {
    __m256i words = (__m256i)v;
    return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
INLINE void store_f16(void *to, vfloat v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store_u16(void *to, vint v) { _mm_storeu_si128(to, low_halves(v)); }
INLINE void store_u8(void *to, vint v) {
    __m128i halves = low_halves(v & 0xFF);
    _mm_storel_epi64(to, _mm_packus_epi16(halves, halves));
}

INLINE vfloat look_up_16(const float *table, vint codes) {
    __m256 low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
    __m256 high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes);
    return choose(MASK(codes > 7), high, low);
}
INLINE vfloat look_up_256(const float *table, vint codes) {
    return _mm256_i32gather_ps(table, (__m256i)codes, sizeof(float));
}

#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
