/* One lane, in standard C, for any processor and compiler. */
#include "kernels.h"

#define WIDTH 1
#define KERNELS plain_kernels
#define KERNELS_NAME "plain"
#include "vectors.h"

enum {
    DROPPED_BITS = 23 - 10,          /* of a float32's mantissa, in a float16 */
    BIAS_CHANGE = (127 - 15) << 23,  /* between their exponents */
    LEAST_NORMAL_F16 = 0x38800000,
    BEYOND_F16 = 0x47800000,
    ONE_HALF = 0x3F000000,
};

INLINE bool any(vint mask) { return mask != 0; }
INLINE vfloat greater(vfloat a, vfloat b) { return a > b ? a : b; }
INLINE vfloat lesser(vfloat a, vfloat b) { return a < b ? a : b; }
INLINE float greatest(vfloat v) { return v; }
INLINE float least(vfloat v) { return v; }

INLINE vint load_u16(const void *from) { uint16_t v; memcpy(&v, from, sizeof v); return v; }
INLINE vint load_u8(const void *from) { return *(const uint8_t *)from; }
INLINE vint load_i8(const void *from) { return *(const int8_t *)from; }
INLINE vdouble load_doubles(const float *from) { return *from; }
INLINE void store_u16(void *to, vint v) { uint16_t n = (uint16_t)v; memcpy(to, &n, sizeof n); }
INLINE void store_u8(void *to, vint v) { *(uint8_t *)to = (uint8_t)v; }
INLINE vfloat look_up_16(const float *table, vint code) { return table[code]; }
INLINE vfloat look_up_256(const float *table, vint code) { return table[code]; }

INLINE vfloat load_f16(const void *from) {
    vint half = load_u16(from), size = half & 0x7FFF, bits = size << DROPPED_BITS;
    if (size < 0x400) bits = bits_of((float)size * 0x1p-24f);
    else if (size < 0x7C00) bits += BIAS_CHANGE;
    else bits |= size == 0x7C00 ? INFINITE : QUIET_NAN;
    return from_bits((vint)((vbits)(half & 0x8000) << 16) | bits);
}

INLINE void store_f16(void *to, vfloat v) {
    vint size = bits_of(v) & MAGNITUDE, half;
    /* The last place of 0.5 is the step between subnormal float16s, so adding it rounds to them. */
    if (size < LEAST_NORMAL_F16) half = bits_of(magnitude(v) + 0.5f) - ONE_HALF;
    else if (size > INFINITE) half = 0x7E00 | (size >> DROPPED_BITS & 0x3FF);
    else if (size >= BEYOND_F16) half = 0x7C00;
    else half = (size - BIAS_CHANGE + 0xFFF + (size >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    store_u16(to, half | (vint)((vbits)bits_of(v) >> 16 & 0x8000));
}

#include "loops.h"
