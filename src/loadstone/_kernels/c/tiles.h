/* Every kernel widens a tile of its inputs to float32, works on it in the first-level cache, and
 * rounds it into the output. The last tile is padded with zeros, so no loop has a ragged end.
 */

enum { TILE = 512 };

#ifdef _MSC_VER
#define ALIGNED __declspec(align(64))
#else
#define ALIGNED __attribute__((aligned(64)))
#endif

#define EACH_TILE(at, count) for (size_t at = 0; at < (count); at += TILE)
#define EACH_VECTOR(i) for (int i = 0; i < TILE; i += WIDTH)

INLINE size_t in_tile(size_t at, size_t count) { return count - at < TILE ? count - at : TILE; }
INLINE size_t size_of(FloatType type) { return type == F32 ? 4 : 2; }

INLINE vfloat from_bf16(vint bits) { return from_bits((vint)((vbits)bits << 16)); }

INLINE vint to_bf16(vfloat v) {
    vbits bits = (vbits)bits_of(v);
    vint rounded = (vint)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    return choose_int(is_nan(v), splat_int(QUIET_NAN >> 16), rounded);
}

INLINE float read_f16(const uint8_t *from) {
    uint16_t half, halves[WIDTH];
    float lanes[WIDTH];
    memcpy(&half, from, sizeof half);
    store_u16(halves, splat_int(half));
    store(lanes, load_f16(halves));
    return lanes[0];
}

/* Returns what was stored. */
INLINE float write_f16(uint8_t *to, float value) {
    uint8_t halves[2 * WIDTH];
    store_f16(halves, splat(value));
    memcpy(to, halves, 2);
    return read_f16(to);
}

static void widen_tile(float *tile, const uint8_t *from, FloatType type) {
    if (type == BF16) EACH_VECTOR(i) store(tile + i, from_bf16(load_u16(from + 2 * i)));
    else if (type == F16) EACH_VECTOR(i) store(tile + i, load_f16(from + 2 * i));
    else EACH_VECTOR(i) store(tile + i, load(from + 4 * i));
}

static void narrow_tile(uint8_t *to, const float *tile, FloatType type) {
    if (type == BF16) EACH_VECTOR(i) store_u16(to + 2 * i, to_bf16(load(tile + i)));
    else if (type == F16) EACH_VECTOR(i) store_f16(to + 2 * i, load(tile + i));
    else EACH_VECTOR(i) store(to + 4 * i, load(tile + i));
}

static void load_tile(float *tile, Floats values, size_t at) {
    size_t count = in_tile(at, values.count), size = size_of(values.type);
    const uint8_t *from = values.data + at * size;
    if (count == TILE) {
        widen_tile(tile, from, values.type);
        return;
    }
    uint8_t padded[4 * TILE] = {0};
    memcpy(padded, from, count * size);
    widen_tile(tile, padded, values.type);
}

static void count_losses(Losses *losses, const float *tile, FloatType type) {
    /* The bits of the largest magnitude that rounds to zero, and of the largest that fits. */
    int32_t flushes = type == F16 ? 0x33000000 : type == BF16 ? 0x00008000 : 0;
    int32_t fits = type == F16 ? 0x477FEFFF : type == BF16 ? 0x7F7F7FFF : INFINITE - 1;
    vint odd = {0};
    EACH_VECTOR(i) {
        vint size = bits_of(load(tile + i)) & MAGNITUDE;
        odd |= (size - (flushes + 1)) | (fits - size);  /* negative outside those two */
    }
    if (!any(MASK(odd < 0))) {
        losses->nonzero += TILE;
        return;
    }
    vint nonzero = {0}, kept = {0}, overflowed = {0};
    EACH_VECTOR(i) {
        vint size = bits_of(load(tile + i)) & MAGNITUDE;
        nonzero -= MASK(size > 0);
        kept -= MASK(size > flushes);
        overflowed -= MASK(size > fits) & MASK(size < INFINITE);
    }
    losses->nonzero += sum_of_lanes(nonzero);
    losses->flushed += sum_of_lanes(nonzero - kept);
    losses->overflowed += sum_of_lanes(overflowed);
}

static void store_tile(Floats out, size_t at, float *tile, Losses *losses) {
    size_t count = in_tile(at, out.count), size = size_of(out.type);
    if (count == TILE) {
        narrow_tile(out.data + at * size, tile, out.type);
    } else {
        uint8_t padded[4 * TILE];
        memset(tile + count, 0, (TILE - count) * sizeof(float));
        narrow_tile(padded, tile, out.type);
        memcpy(out.data + at * size, padded, count * size);
    }
    count_losses(losses, tile, out.type);
}

/* Which NaN an operation gives depends on the processor, so results hold only this one. */
INLINE vfloat canonical(vfloat v) { return choose(is_nan(v), from_bits(splat_int(QUIET_NAN)), v); }

static Losses cast(Floats out, Floats values) {
    ALIGNED float tile[TILE];
    Losses losses = {0};
    EACH_TILE(at, out.count) {
        load_tile(tile, values, at);
        store_tile(out, at, tile, &losses);
    }
    return losses;
}

static void subtract_tile(float *tile, const float *origin) {
    EACH_VECTOR(i) store(tile + i, load(tile + i) - load(origin + i));
}
