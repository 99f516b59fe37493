/* What the module and the loops share. The loops trust their arguments; module.c checks them. */
#ifndef LOADSTONE_KERNELS_H
#define LOADSTONE_KERNELS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* On these machines the build fails, and the NumPy forms do the work. */
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian machine."
#endif
#if defined(__FAST_MATH__) || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "The kernels need every operation rounded as IEEE 754 says."
#endif

#ifdef _MSC_VER
#pragma fp_contract(off)  /* setup.py says the same to the other compilers */
#endif

/* The vector widths are written with GCC's and clang's vector types. MSVC builds the plain one. */
#if defined(__GNUC__) && defined(__x86_64__)
#define HAS_X86_WIDTHS
#elif defined(__GNUC__) && defined(__aarch64__)
#define HAS_NEON_WIDTH
#endif

/* Numbered as ggml numbers them. */
typedef enum { F32 = 0, F16 = 1, BF16 = 30 } FloatType;
typedef enum {
    Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
} BlockType;

enum { SUM_LANES = 16, PATTERNS = 1 << 16 };

typedef struct {
    BlockType type;
    size_t values, bytes;
    bool encodable;
} BlockFormat;

/* A run of floats, at any alignment. `data` is NULL for an optional run that was left out. */
typedef struct {
    uint8_t *data;
    FloatType type;
    size_t count;
} Floats;

/* The fields of these are described where `_codecs` has their Python twins. */
typedef struct {
    int64_t overflowed, flushed, nonzero;
} Losses;

typedef struct {
    Floats values;
    float weight, threshold, rescale;
    size_t ties_end;
    const uint8_t *keep;
} Term;

typedef struct {
    const uint8_t *bytes;
    size_t rows, columns, row_bytes;
    int bits;
    bool high_first;
} Codes;

typedef struct {
    const float *table, *zeros, *scales, *biases;
    const int32_t *group_of;
    size_t groups, group_size;
    float factor;
    FloatType product_type;
} Scaling;

typedef struct {
    int64_t nan, inf, zeros;
    double least, most, total, squares;
} Summary;

typedef struct {
    int64_t unlike, changed, mismatched;
    double max_abs, max_rel, aa, ab, bb, squared_error;
} Comparison;

typedef struct {
    const char *name;
    Losses (*cast)(Floats out, Floats values);
    Losses (*weighted_sum)(Floats out, const Term *terms, size_t count, float divisor);
    Losses (*add_tasks)(Floats out, Floats base, const Term *tasks, size_t count, bool elect,
                        bool normalize, float scale);
    void (*count_magnitudes)(int64_t *counts, Floats values, Floats base, int prefix);
    void (*unpack)(uint8_t *out, Codes codes);
    Losses (*dequantize)(Floats out, Codes codes, Scaling scaling);
    void (*products)(double out[3], Floats a, Floats b, Floats base);
    Summary (*summarize)(Floats values, double centre);
    Comparison (*compare)(Floats a, Floats b, double rtol, double atol);
    void (*count_bins)(int64_t *counts, int bins, Floats values, double least, double most);
    void (*count_patterns)(int64_t *counts, const uint8_t *values, size_t count, bool wide);
    void (*add_counts)(int64_t *counts, const int64_t *more, size_t count);
    Summary (*summarize_counts)(const int64_t *counts, FloatType type, double centre);
    void (*bin_counts)(int64_t *out, int bins, const int64_t *counts, FloatType type, double least,
                       double most);
    Losses (*decode)(Floats out, const uint8_t *blocks, BlockFormat format);
    bool (*encode)(uint8_t *blocks, Floats values, BlockFormat format);
} Kernels;

extern const Kernels plain_kernels, avx2_kernels, avx512_kernels, neon_kernels;

#endif
