/* The loops of _codecs/ggml/encoders.py, which explains the method.
 *
 * The searches of the K types give each lane a group of its own. Every sum then runs in the order
 * of a scalar loop, so that the blocks are the same at every width.
 */

#define NEGLIGIBLE 1e-15f
#define TOO_LARGE 0x1p30f

enum { WIDE_GROUP = 32, WIDE_GROUPS = TILE / WIDE_GROUP, NARROW_GROUPS = TILE / RUN };

/* The nearest integer within bounds, ties to even. NaN gives `low`. */
INLINE vfloat nearest(vfloat v, float low, float high) {
    const float no_fraction = 0x1.8p23f;  /* a float this large has none */
    return (lesser(greater(v, splat(low)), splat(high)) + no_fraction) - no_fraction;
}

INLINE int nearest_one(float x, float low, float high) {
    return (int)greatest(nearest(splat(x), low, high));
}

/* The reverse of add_planes. */
INLINE void pack_planes(uint8_t *packed, const uint8_t *codes, int count, int bits, int run,
                        int shift) {
    uint64_t mask = ((UINT64_C(1) << bits) - 1) * UINT64_C(0x0101010101010101);
    for (int at = 0; at < count; at += 8 / bits * run, packed += run) {
        for (int i = 0; i < run; i += 8) {
            uint64_t planes = 0, word;
            for (int plane = 0; plane < 8 / bits; plane++) {
                memcpy(&word, codes + at + plane * run + i, sizeof word);
                planes |= (word >> shift & mask) << plane * bits;
            }
            memcpy(packed + i, &planes, sizeof planes);
        }
    }
}

static bool encode_q8_0(uint8_t *block, const float *x) {
    vfloat peak = {0};
    for (int i = 0; i < SMALL_BLOCK; i += WIDTH) peak = greater(magnitude(load(x + i)), peak);
    float scale = greatest(peak) / 127, inverse = 1 / scale;
    if (!isfinite(inverse)) inverse = 0;
    /* Adding this and truncating rounds halves away from zero, and nothing less than a half. */
    vint almost_half = bits_of(splat(0x1.fffffep-2f));
    for (int i = 0; i < SMALL_BLOCK; i += WIDTH) {
        vfloat v = load(x + i) * inverse;
        v += from_bits((bits_of(v) & ~MAGNITUDE) | almost_half);
        store_u8(block + 2 + i, CONVERT(v, vint));
    }
    return isfinite(write_f16(block, scale));
}

/* The first value of the greatest magnitude, or 0.0. */
INLINE float signed_peak(const float *x, float low, float high) {
    if (high != -low) return high > -low ? high : low;
    while (fabsf(*x) != high) x++;
    return *x + 0.0f;
}

static bool encode_small_block(uint8_t *block, const float *x, BlockType type) {
    bool offset = type == Q4_1 || type == Q5_1, fifths = type == Q5_0 || type == Q5_1;
    float top = fifths ? 31.0f : 15.0f, zero = offset ? 0 : (top + 1) / 2;
    vfloat lows = load(x), highs = lows;
    for (int i = WIDTH; i < SMALL_BLOCK; i += WIDTH) {
        lows = lesser(load(x + i), lows);
        highs = greater(load(x + i), highs);
    }
    float low = least(lows) + 0.0f, high = greatest(highs) + 0.0f, origin = offset ? low : 0;
    float scale = offset ? (high - low) / top : signed_peak(x, low, high) / -zero;
    float inverse = scale ? 1 / scale : 0;
    uint8_t codes[SMALL_BLOCK] = {0};
    for (int i = 0; isfinite(inverse) && i < SMALL_BLOCK; i += WIDTH) {
        vfloat v = (load(x + i) - origin) * inverse + (zero + 0.5f);
        store_u8(codes + i, CONVERT(lesser(v, splat(top)), vint));
    }
    bool fits = isfinite(write_f16(block, scale));
    block += 2;
    if (offset) {
        fits &= isfinite(write_f16(block, origin)) != 0;
        block += 2;
    }
    for (int i = 0; fifths && i < 4; i++) {
        uint64_t word;
        memcpy(&word, codes + 8 * i, sizeof word);
        /* The product gathers one bit of each byte in its top byte. */
        word = (word >> 4 & UINT64_C(0x0101010101010101)) * UINT64_C(0x0102040810204080);
        *block++ = (uint8_t)(word >> 56);
    }
    pack_planes(block, codes, SMALL_BLOCK, 4, 16, 0);
    return fits;
}

/* Lane g of x[i] becomes value i of group g. */
static void transpose(vfloat *x, const float *groups, int size) {
    for (int i = 0; i < size; i++) {
        float lanes[WIDTH];
        for (int group = 0; group < WIDTH; group++) lanes[group] = groups[group * size + i];
        x[i] = load(lanes);
    }
}

/* The best line of each group, and the rounding, (x - origin) * inverse, that it was fitted to. */
typedef struct {
    float scale[NARROW_GROUPS], offset[NARROW_GROUPS];
    float inverse[NARROW_GROUPS], origin[NARROW_GROUPS];
} Fits;

INLINE vfloat line_error(const vfloat *x, const vfloat *weights, const vfloat *codes, vfloat scale,
                         vfloat offset) {
    vfloat error = {0};
    for (int i = 0; i < WIDE_GROUP; i++) {
        vfloat miss = scale * codes[i] + offset - x[i];
        error += weights[i] * (miss * miss);
    }
    return error;
}

static void fit_lines(Fits *fits, const float *tile, int group, bool fifths) {
    float top = fifths ? 31.0f : 15.0f, first_stretch = fifths ? -0.5f : -1.0f, roots[WIDTH];
    int tries = fifths ? 16 : 21;
    vfloat x[WIDE_GROUP], weights[WIDE_GROUP], codes[WIDE_GROUP];
    transpose(x, tile + group * WIDE_GROUP, WIDE_GROUP);

    vfloat offset = {0}, high = x[0], squares = {0}, sum_w = {0}, sum_x = {0};
    for (int i = 0; i < WIDE_GROUP; i++) {
        offset = lesser(x[i], offset);
        high = greater(x[i], high);
        squares += x[i] * x[i];
    }
    store(roots, squares / (float)WIDE_GROUP);
    for (int lane = 0; lane < WIDTH; lane++) roots[lane] = sqrtf(roots[lane]);
    vint varied = MASK(high != offset);
    vfloat inverse = only(varied, top / (high - offset)), origin = offset;
    vfloat scale = only(varied, 1 / inverse);
    for (int i = 0; i < WIDE_GROUP; i++) {
        weights[i] = load(roots) + magnitude(x[i]);
        sum_w += weights[i];
        sum_x += weights[i] * x[i];
        codes[i] = nearest(inverse * (x[i] - offset), 0, top);
    }
    vfloat best = line_error(x, weights, codes, scale, offset);

    for (int step = 0; step < tries; step++) {
        vfloat tried = (first_stretch + 0.1f * (float)step + top) / (high - offset);
        vfloat sum_c = {0}, sum_cc = {0}, sum_cx = {0};
        for (int i = 0; i < WIDE_GROUP; i++) {
            codes[i] = nearest(tried * (x[i] - offset), 0, top);
            vfloat weighted = weights[i] * codes[i];
            sum_c += weighted;
            sum_cc += weighted * codes[i];
            sum_cx += weighted * x[i];
        }
        vfloat determinant = sum_w * sum_cc - sum_c * sum_c;
        vfloat slope = (sum_w * sum_cx - sum_x * sum_c) / determinant;
        vfloat intercept = (sum_cc * sum_x - sum_c * sum_cx) / determinant;
        vint positive = MASK(intercept > 0);
        slope = choose(positive, sum_cx / sum_cc, slope);
        intercept = only(~positive, intercept);
        vfloat error = line_error(x, weights, codes, slope, intercept);
        vint better = varied & MASK(determinant > 0) & MASK(error < best);
        best = choose(better, error, best);
        inverse = choose(better, tried, inverse);
        origin = choose(better, offset, origin);
        scale = choose(better, slope, scale);
        offset = choose(better, intercept, offset);
    }
    store(fits->scale + group, scale);
    store(fits->offset + group, -offset);
    store(fits->inverse + group, inverse);
    store(fits->origin + group, origin);
}

/* Eight factors as 6-bit multiples of one float16, which is stored and returned. */
static float share_factor(uint8_t *to, int multiples[8], const float *factors) {
    float peak = 0;
    for (int i = 0; i < 8; i++) peak = factors[i] > peak ? factors[i] : peak;
    float inverse = peak > 0 ? 63 / peak : 0;
    for (int i = 0; i < 8; i++) multiples[i] = nearest_one(inverse * factors[i], 0, 63);
    return write_f16(to, peak / 63);
}

static bool encode_q4_k_or_q5_k(uint8_t *block, const float *x, const Fits *fits, int first,
                                bool fifths) {
    int scales[8], offsets[8];
    uint8_t codes[K_BLOCK];
    float scale = share_factor(block, scales, fits->scale + first);
    float offset = share_factor(block + 2, offsets, fits->offset + first);
    for (int i = 0; i < 4; i++) {
        block[4 + i] = (uint8_t)(scales[i] | scales[i + 4] >> 4 << 6);
        block[8 + i] = (uint8_t)(offsets[i] | offsets[i + 4] >> 4 << 6);
        block[12 + i] = (uint8_t)((scales[i + 4] & 15) | (offsets[i + 4] & 15) << 4);
    }
    for (int i = 0; i < K_BLOCK; i += WIDTH) {
        int group = i / WIDE_GROUP;
        float step = scale * (float)scales[group];
        vfloat v = load(x + i);
        if (step) v = (v + offset * (float)offsets[group]) / step;
        else v = fits->inverse[first + group] * (v - fits->origin[first + group]);
        store_u8(codes + i, CONVERT(nearest(v, 0, fifths ? 31.0f : 15.0f), vint));
    }
    if (fifths) pack_planes(block + 16, codes, K_BLOCK, 1, 32, 4);
    pack_planes(block + (fifths ? 48 : 16), codes, K_BLOCK, 4, 32, 0);
    return isfinite(scale) && isfinite(offset);
}

static void fit_slopes(Fits *fits, const float *tile, int group) {
    vfloat x[RUN], peak = {0}, scale = {0}, inverse = {0}, best = {0};
    transpose(x, tile + group * RUN, RUN);
    for (int i = 0; i < RUN; i++)
        peak = choose(MASK(magnitude(x[i]) > magnitude(peak)), x[i], peak);
    vint matters = MASK(magnitude(peak) >= NEGLIGIBLE);
    peak = choose(matters, peak, splat(1));
    for (int step = 0; step < 19; step++) {
        int tenths = step == 0 ? 0 : step < 10 ? step - 10 : step - 9;
        vfloat tried = -(32 + 0.1f * (float)tenths) / peak, sum_cx = {0}, sum_cc = {0};
        for (int i = 0; i < RUN; i++) {
            vfloat code = nearest(tried * x[i], -32, 31), weight = x[i] * x[i];
            sum_cx += weight * x[i] * code;
            sum_cc += weight * code * code;
        }
        vint better = step ? MASK(sum_cx * sum_cx > best * sum_cc) : splat_int(-1);
        better &= matters & MASK(sum_cc > 0);
        scale = choose(better, sum_cx / sum_cc, scale);
        best = choose(better, scale * sum_cx, best);
        inverse = choose(better, tried, inverse);
    }
    store(fits->scale + group, scale);
    store(fits->inverse + group, inverse);
}

static bool encode_q6_k(uint8_t *block, const float *x, const Fits *fits, int first) {
    const float *scales = fits->scale + first;
    uint8_t codes[K_BLOCK] = {0};
    float peak = 0;
    for (int run = 0; run < K_RUNS; run++)
        if (fabsf(scales[run]) > fabsf(peak)) peak = scales[run];
    if (fabsf(peak) < NEGLIGIBLE) {
        memset(block, 0, 210);
        return true;
    }
    float inverse = -128 / peak, scale = write_f16(block + 208, 1 / inverse);
    for (int run = 0; run < K_RUNS; run++) {
        int multiple = nearest_one(inverse * scales[run], -128, 127);
        float step = scale * (float)multiple, fitted = fits->inverse[first + run];
        block[192 + run] = (uint8_t)multiple;
        for (int i = run * RUN; fitted && i < (run + 1) * RUN; i += WIDTH) {
            vfloat v = step ? load(x + i) / step : load(x + i) * fitted;
            store_u8(codes + i, CONVERT(nearest(v, -32, 31), vint) + 32);
        }
    }
    pack_planes(block, codes, K_BLOCK, 4, 64, 0);
    pack_planes(block + 128, codes, K_BLOCK, 2, 32, 4);
    return isfinite(scale);
}

/* False if a value is not finite, or too large for a float16 scale. */
static bool encode(uint8_t *blocks, Floats values, BlockFormat format) {
    ALIGNED float tile[TILE];
    ALIGNED Fits fits;
    BlockType type = format.type;
    EACH_TILE(at, values.count) {
        load_tile(tile, values, at);
        vint unfit = {0};
        EACH_VECTOR(i) unfit |= ~MASK(magnitude(load(tile + i)) < TOO_LARGE);
        if (any(unfit)) return false;

        for (int group = 0; type == Q6_K && group < NARROW_GROUPS; group += WIDTH)
            fit_slopes(&fits, tile, group);
        for (int group = 0; (type == Q4_K || type == Q5_K) && group < WIDE_GROUPS; group += WIDTH)
            fit_lines(&fits, tile, group, type == Q5_K);

        int count = (int)in_tile(at, values.count);
        for (int i = 0; i < count; i += (int)format.values, blocks += format.bytes) {
            const float *x = tile + i;
            bool done;
            if (type == Q8_0) done = encode_q8_0(blocks, x);
            else if (format.values == SMALL_BLOCK) done = encode_small_block(blocks, x, type);
            else if (type == Q6_K) done = encode_q6_k(blocks, x, &fits, i / RUN);
            else done = encode_q4_k_or_q5_k(blocks, x, &fits, i / WIDE_GROUP, type == Q5_K);
            if (!done) return false;
        }
    }
    return true;
}
