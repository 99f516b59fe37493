#include "kernels.h"
#ifdef HAS_X86_WIDTHS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define WIDTH 16
#define KERNELS avx512_kernels
#define KERNELS_NAME "avx512"
#include "vectors.h"

INLINE bool any(vint mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
INLINE vfloat greater(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vfloat lesser(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE float greatest(vfloat v) { return _mm512_reduce_max_ps(v); }
INLINE float least(vfloat v) { return _mm512_reduce_min_ps(v); }

INLINE vfloat load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vint load_u16(const void *from) {
    return (vint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}
INLINE vint load_u8(const void *from) { return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vint load_i8(const void *from) { return (vint)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE vdouble load_doubles(const float *from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }

INLINE void store_f16(void *to, vfloat v) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store_u16(void *to, vint v) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)v));
}
INLINE void store_u8(void *to, vint v) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v)); }

INLINE vfloat look_up_16(const float *table, vint codes) {
    return _mm512_permutexvar_ps((__m512i)codes, load(table));
}
INLINE vfloat look_up_256(const float *table, vint codes) {
    return _mm512_i32gather_ps((__m512i)codes, table, sizeof(float));
}

#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
