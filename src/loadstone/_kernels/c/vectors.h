/* Vectors of WIDTH lanes, on which C's operators work lane by lane.
 *
 * A mask has all ones in the lanes where its comparison holds. Each width's file adds:
 *   any                       whether a mask is set in some lane
 *   greater, lesser           a > b ? a : b and a < b ? a : b, so a NaN gives b
 *   greatest, least           across the lanes of one vector that has no NaN
 *   load_f16, store_f16       rounded to nearest even; a NaN keeps its payload and turns quiet
 *   load_u16, store_u16, load_u8, load_i8, store_u8    between narrow integers and lanes
 *   load_doubles              from DOUBLE_WIDTH floats
 *   look_up_16, look_up_256   in a table of that many floats
 */

#if WIDTH > 1
#define INLINE static inline __attribute__((always_inline))
#define DOUBLE_WIDTH (WIDTH / 2)
typedef float vfloat __attribute__((vector_size(WIDTH * 4)));
typedef int32_t vint __attribute__((vector_size(WIDTH * 4)));
typedef uint32_t vbits __attribute__((vector_size(WIDTH * 4)));
typedef double vdouble __attribute__((vector_size(WIDTH * 4)));
typedef int64_t vlong __attribute__((vector_size(WIDTH * 4)));
#define MASK(comparison) ((vint)(comparison))
#define LONG_MASK(comparison) ((vlong)(comparison))
#define CONVERT(value, type) __builtin_convertvector(value, type)
#else
#define INLINE static inline
#define DOUBLE_WIDTH 1
typedef float vfloat;
typedef int32_t vint;
typedef uint32_t vbits;
typedef double vdouble;
typedef int64_t vlong;
#define MASK(comparison) (-(vint)(comparison))
#define LONG_MASK(comparison) (-(vlong)(comparison))
#define CONVERT(value, type) ((type)(value))
#endif

enum { MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000, QUIET_NAN = 0x7FC00000 };

/* Subtracting zero changes no value, not even -0.0. */
INLINE vfloat splat(float x) { vfloat zero = {0}; return x - zero; }
INLINE vint splat_int(int32_t x) { vint zero = {0}; return x - zero; }

INLINE vfloat load(const void *from) { vfloat v; memcpy(&v, from, sizeof v); return v; }
INLINE void store(void *to, vfloat v) { memcpy(to, &v, sizeof v); }
INLINE vint bits_of(vfloat v) { vint bits; memcpy(&bits, &v, sizeof v); return bits; }
INLINE vfloat from_bits(vint bits) { return load(&bits); }

INLINE vint choose_int(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) {
    return from_bits(choose_int(mask, bits_of(yes), bits_of(no)));
}
INLINE vfloat only(vint mask, vfloat v) { return from_bits(mask & bits_of(v)); }
INLINE vfloat magnitude(vfloat v) { return from_bits(bits_of(v) & MAGNITUDE); }
INLINE vint is_finite(vfloat v) { return MASK((bits_of(v) & MAGNITUDE) < INFINITE); }
INLINE vint is_nan(vfloat v) { return MASK(v != v); }

static int64_t sum_of_lanes(vint v) {
    int32_t lanes[WIDTH];
    int32_t total = 0;
    memcpy(lanes, &v, sizeof v);
    for (int i = 0; i < WIDTH; i++) total += lanes[i];
    return total;
}

INLINE vdouble double_magnitude(vdouble v) {
    vlong bits;
    memcpy(&bits, &v, sizeof v);
    bits &= INT64_MAX;
    memcpy(&v, &bits, sizeof v);
    return v;
}

INLINE vdouble choose_double(vlong mask, vdouble yes, vdouble no) {
    vlong a, b;
    memcpy(&a, &yes, sizeof a);
    memcpy(&b, &no, sizeof b);
    a = (mask & a) | (~mask & b);
    memcpy(&yes, &a, sizeof a);
    return yes;
}
