/* The loops of _codecs/ggml/decoders.py, which names the fields of each block. */

enum { RUN = 16, SMALL_BLOCK = 32, K_BLOCK = 256, K_RUNS = K_BLOCK / RUN };

/* A value is (code - zero) * scale - offset, with a scale and an offset for each run. */
typedef struct {
    uint8_t codes[K_BLOCK];
    float scales[K_RUNS], offsets[K_RUNS];
    int zero;
} Fields;

/* Each `run` bytes give their lowest `bits` bits, then the next lowest, and so on.
 * Those become the codes if `shift` is 0, and else their higher bits.
 */
INLINE void add_planes(uint8_t *codes, const uint8_t *packed, int count, int bits, int run,
                       int shift) {
    uint64_t mask = ((UINT64_C(1) << bits) - 1) * UINT64_C(0x0101010101010101);
    for (int at = 0; at < count; packed += run) {
        for (int place = 0; place < 8; place += bits, at += run) {
            for (int i = 0; i < run; i += 8) {
                uint64_t word, lower = 0;
                memcpy(&word, packed + i, sizeof word);
                if (shift) memcpy(&lower, codes + at + i, sizeof lower);
                word = lower | (word >> place & mask) << shift;
                memcpy(codes + at + i, &word, sizeof word);
            }
        }
    }
}

INLINE void read_small_block(Fields *fields, const uint8_t *block, BlockType type) {
    bool offset = type == Q4_1 || type == Q5_1, fifths = type == Q5_0 || type == Q5_1;
    const uint8_t *codes = block + (offset ? 4 : 2);
    fields->scales[0] = fields->scales[1] = read_f16(block);
    /* These types add their offset. A NaN passes through either operation with its own sign. */
    float added = offset ? read_f16(block + 2) : -0.0f;
    fields->offsets[0] = fields->offsets[1] = isnan(added) ? added : -added;
    fields->zero = type == Q8_0 ? 128 : offset ? 0 : fifths ? 16 : 8;
    if (type == Q8_0) {
        for (int i = 0; i < SMALL_BLOCK; i += WIDTH)
            store_u8(fields->codes + i, load_i8(codes + i) + 128);
        return;
    }
    add_planes(fields->codes, codes + (fifths ? 4 : 0), SMALL_BLOCK, 4, 16, 0);
    for (int i = 0; fifths && i < 4; i++) {
        uint64_t word;
        memcpy(&word, fields->codes + 8 * i, sizeof word);
        word |= spread_codes(codes[i], 1) << 4;
        memcpy(fields->codes + 8 * i, &word, sizeof word);
    }
}

static void read_q2_k(Fields *fields, const uint8_t *block) {
    float scale = read_f16(block + 80), offset = read_f16(block + 82);
    for (int run = 0; run < K_RUNS; run++) {
        fields->scales[run] = scale * (float)(block[run] & 15);
        fields->offsets[run] = offset * (float)(block[run] >> 4);
    }
    fields->zero = 0;
    add_planes(fields->codes, block + 16, K_BLOCK, 2, 32, 0);
}

static void read_q3_k(Fields *fields, const uint8_t *block) {
    float scale = read_f16(block + 108);
    for (int run = 0; run < K_RUNS; run++) {
        int low = block[96 + run % 8] >> run / 8 * 4 & 15;
        int high = block[104 + run % 4] >> run / 4 * 2 & 3;
        fields->scales[run] = scale * (float)((low | high << 4) - 32);
        fields->offsets[run] = 0;
    }
    fields->zero = 4;
    add_planes(fields->codes, block + 32, K_BLOCK, 2, 32, 0);
    add_planes(fields->codes, block, K_BLOCK, 1, 32, 2);
}

static void read_q4_k_or_q5_k(Fields *fields, const uint8_t *block, bool fifths) {
    float scale = read_f16(block), offset = read_f16(block + 2);
    const uint8_t *scales = block + 4, *offsets = block + 8, *nibbles = block + 12;
    for (int run = 0; run < K_RUNS; run++) {
        int i = run / 2 % 4;
        bool early = run < K_RUNS / 2;
        int own_scale = early ? scales[i] & 63 : (nibbles[i] & 15) | scales[i] >> 6 << 4;
        int own_offset = early ? offsets[i] & 63 : nibbles[i] >> 4 | offsets[i] >> 6 << 4;
        fields->scales[run] = scale * (float)own_scale;
        fields->offsets[run] = offset * (float)own_offset;
    }
    fields->zero = 0;
    add_planes(fields->codes, block + (fifths ? 48 : 16), K_BLOCK, 4, 32, 0);
    if (fifths) add_planes(fields->codes, block + 16, K_BLOCK, 1, 32, 4);
}

static void read_q6_k(Fields *fields, const uint8_t *block) {
    float scale = read_f16(block + 208);
    for (int run = 0; run < K_RUNS; run++) {
        fields->scales[run] = scale * (float)(int8_t)block[192 + run];
        fields->offsets[run] = 0;
    }
    fields->zero = 32;
    add_planes(fields->codes, block, K_BLOCK, 4, 64, 0);
    add_planes(fields->codes, block + 128, K_BLOCK, 2, 32, 4);
}

static Losses decode(Floats out, const uint8_t *blocks, BlockFormat format) {
    ALIGNED float tile[TILE];
    ALIGNED Fields fields;
    Losses losses = {0};
    BlockType type = format.type;
    EACH_TILE(at, out.count) {
        float *end = tile + in_tile(at, out.count);
        for (float *values = tile; values < end; values += format.values, blocks += format.bytes) {
            if (format.values == SMALL_BLOCK) read_small_block(&fields, blocks, type);
            else if (type == Q2_K) read_q2_k(&fields, blocks);
            else if (type == Q3_K) read_q3_k(&fields, blocks);
            else if (type == Q6_K) read_q6_k(&fields, blocks);
            else read_q4_k_or_q5_k(&fields, blocks, type == Q5_K);
            for (size_t i = 0; i < format.values; i += WIDTH) {
                vfloat codes = CONVERT(load_u8(fields.codes + i) - fields.zero, vfloat);
                vfloat scaled = codes * fields.scales[i / RUN];
                store(values + i, scaled - fields.offsets[i / RUN]);
            }
        }
        store_tile(out, at, tile, &losses);
    }
    return losses;
}
