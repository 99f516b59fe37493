/* The loops of _codecs/bits.py and _codecs/scaled.py. */

/* Spread the eight codes at the bottom of a word over its bytes, by halving them three times. */
INLINE uint64_t spread_codes(uint64_t word, int bits) {
    uint64_t four = (UINT64_C(1) << 4 * bits) - 1;
    uint64_t two = ((UINT64_C(1) << 2 * bits) - 1) * UINT64_C(0x0000000100000001);
    uint64_t one = ((UINT64_C(1) << bits) - 1) * UINT64_C(0x0001000100010001);
    word = (word & four) | (word >> 4 * bits & four) << 32;
    word = (word & two) | (word >> 2 * bits & two) << 16;
    return (word & one) | (word >> bits & one) << 8;
}

/* The codes of a row from `at`, which starts a tile. The rest of the tile is codes too. */
static void unpack_tile(uint8_t *out, Codes codes, size_t row, size_t at) {
    int bits = codes.bits;
    size_t skipped = at / 8 * bits, left = codes.row_bytes - skipped;
    const uint8_t *from = codes.bytes + row * codes.row_bytes + skipped;
    uint8_t padded[TILE + sizeof(uint64_t)];
    if (left < (size_t)TILE / 8 * bits + sizeof(uint64_t)) {  /* whole words are read */
        memset(padded, 0, sizeof padded);
        from = memcpy(padded, from, left);
    }
    if (bits == 8) {
        memcpy(out, from, TILE);
    } else if (bits == 4) {
        int first = codes.high_first ? 4 : 0;
        for (int i = 0; i < TILE / 2; i += WIDTH) {
            vint pair = load_u8(from + i);
            store_u16(out + 2 * i, (pair >> first & 15) | (pair >> (4 - first) & 15) << 8);
        }
    } else if (codes.high_first) {
        for (int i = 0; i < TILE; i++)
            out[i] = from[i * bits / 8] >> (8 - bits - i * bits % 8) & ((1 << bits) - 1);
    } else {
        for (int i = 0; i < TILE / 8; i++) {
            uint64_t word;
            memcpy(&word, from + i * bits, sizeof word);
            word = spread_codes(word, bits);
            memcpy(out + 8 * i, &word, sizeof word);
        }
    }
}

static void unpack(uint8_t *out, Codes codes) {
    ALIGNED uint8_t tile[TILE];
    for (size_t row = 0; row < codes.rows; row++) {
        EACH_TILE(at, codes.columns) {
            unpack_tile(tile, codes, row, at);
            memcpy(out + row * codes.columns + at, tile, in_tile(at, codes.columns));
        }
    }
}

/* Give each of `count` columns its group's entry. The tile has room for one vector more. */
static void spread_field(float *tile, const float *field, const Scaling *scaling, size_t at,
                         size_t count) {
    if (scaling->group_of) {
        for (size_t i = 0; i < count; i++) tile[i] = field[scaling->group_of[at + i]];
        return;
    }
    size_t size = scaling->group_size, end = size - at % size;
    field += at / size;
    for (size_t start = 0; start < count; start = end, end += size) {
        vfloat entry = splat(*field++);
        for (size_t i = start; i < end && i < count; i += WIDTH) store(tile + i, entry);
    }
}

static void look_up_tile(float *tile, const uint8_t *codes, const float *table, int bits) {
    if (!table) EACH_VECTOR(i) store(tile + i, CONVERT(load_u8(codes + i), vfloat));
    else if (bits == 4) EACH_VECTOR(i) store(tile + i, look_up_16(table, load_u8(codes + i)));
    else EACH_VECTOR(i) store(tile + i, look_up_256(table, load_u8(codes + i)));
}

static Losses dequantize(Floats out, Codes codes, Scaling scaling) {
    ALIGNED uint8_t unpacked[TILE], rounded[2 * TILE];
    ALIGNED float tile[TILE], field[TILE + WIDTH] = {0};
    Losses losses = {0};
    for (size_t row = 0; row < codes.rows; row++) {
        Floats line = {out.data + row * codes.columns * size_of(out.type), out.type, codes.columns};
        size_t first = row * scaling.groups;
        EACH_TILE(at, codes.columns) {
            size_t count = in_tile(at, codes.columns);
            unpack_tile(unpacked, codes, row, at);
            look_up_tile(tile, unpacked, scaling.table, codes.bits);
            if (scaling.zeros) {
                spread_field(field, scaling.zeros + first, &scaling, at, count);
                subtract_tile(tile, field);
            }
            spread_field(field, scaling.scales + first, &scaling, at, count);
            EACH_VECTOR(i)
                store(tile + i, canonical(load(tile + i) * load(field + i) * scaling.factor));
            if (scaling.product_type != F32) {
                narrow_tile(rounded, tile, scaling.product_type);
                widen_tile(tile, rounded, scaling.product_type);
            }
            if (scaling.biases) {
                spread_field(field, scaling.biases + first, &scaling, at, count);
                EACH_VECTOR(i) store(tile + i, canonical(load(tile + i) + load(field + i)));
            }
            store_tile(line, at, tile, &losses);
        }
    }
    return losses;
}
