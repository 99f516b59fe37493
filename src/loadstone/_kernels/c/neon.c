#include "kernels.h"
#ifdef HAS_NEON_WIDTH
#include <arm_neon.h>

#define WIDTH 4
#define KERNELS neon_kernels
#define KERNELS_NAME "neon"
#include "vectors.h"

typedef uint16_t four_u16 __attribute__((vector_size(8)));
typedef uint8_t four_u8 __attribute__((vector_size(4)));
typedef int8_t four_i8 __attribute__((vector_size(4)));

INLINE bool any(vint mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
/* NEON's own maximum and minimum treat NaN and -0.0 otherwise. */
INLINE vfloat greater(vfloat a, vfloat b) { return choose(MASK(a > b), a, b); }
INLINE vfloat lesser(vfloat a, vfloat b) { return choose(MASK(a < b), a, b); }
INLINE float greatest(vfloat v) { return vmaxvq_f32((float32x4_t)v); }
INLINE float least(vfloat v) { return vminvq_f32((float32x4_t)v); }

INLINE vfloat load_f16(const void *from) {
    float16x4_t halves;
    memcpy(&halves, from, sizeof halves);
    return (vfloat)vcvt_f32_f16(halves);
}
INLINE vint load_u16(const void *from) { four_u16 v; memcpy(&v, from, 8); return CONVERT(v, vint); }
INLINE vint load_u8(const void *from) { four_u8 v; memcpy(&v, from, 4); return CONVERT(v, vint); }
INLINE vint load_i8(const void *from) { four_i8 v; memcpy(&v, from, 4); return CONVERT(v, vint); }
INLINE vdouble load_doubles(const float *from) { return (vdouble)vcvt_f64_f32(vld1_f32(from)); }

INLINE void store_f16(void *to, vfloat v) {
    float16x4_t halves = vcvt_f16_f32((float32x4_t)v);
    memcpy(to, &halves, sizeof halves);
}
INLINE void store_u16(void *to, vint v) { four_u16 n = CONVERT(v, four_u16); memcpy(to, &n, 8); }
INLINE void store_u8(void *to, vint v) { four_u8 n = CONVERT(v, four_u8); memcpy(to, &n, 4); }

INLINE vfloat look_up_256(const float *table, vint codes) {
    return (vfloat){table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
}
INLINE vfloat look_up_16(const float *table, vint codes) { return look_up_256(table, codes); }

#include "loops.h"
#endif
