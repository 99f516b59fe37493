/* The loops of _codecs/patterns.py. */

static void count_patterns(int64_t *counts, const uint8_t *values, size_t count, bool wide) {
    if (!wide) {
        for (size_t i = 0; i < count; i++) counts[values[i]]++;
        return;
    }
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {  /* one at a time, the loop itself can double the cost */
        uint64_t four;
        memcpy(&four, values + 2 * i, sizeof four);
        counts[four & 0xFFFF]++;
        counts[four >> 16 & 0xFFFF]++;
        counts[four >> 32 & 0xFFFF]++;
        counts[four >> 48]++;
    }
    for (; i < count; i++) counts[values[2 * i] | values[2 * i + 1] << 8]++;
}

static void add_counts(int64_t *counts, const int64_t *more, size_t count) {
    for (size_t i = 0; i < count; i++) counts[i] += more[i];
}

/* The values of the patterns from `first` on. False, with the tile unset, if none occurs. */
static bool load_patterns(float *tile, const int64_t *counts, size_t first, FloatType type) {
    int64_t occurring = 0;
    for (int i = 0; i < TILE; i++) occurring |= counts[first + i];
    if (!occurring) return false;
    uint16_t patterns[TILE];
    for (int i = 0; i < TILE; i++) patterns[i] = (uint16_t)(first + i);
    widen_tile(tile, (const uint8_t *)patterns, type);
    return true;
}

static Summary summarize_counts(const int64_t *counts, FloatType type, double centre) {
    ALIGNED float tile[TILE];
    Summary found = {.least = INFINITY, .most = -INFINITY};
    EACH_TILE(first, PATTERNS) {
        if (!load_patterns(tile, counts, first, type)) continue;
        for (int i = 0; i < TILE; i++) {
            int64_t count = counts[first + i];
            double x = tile[i];
            if (isnan(x)) {
                found.nan += count;
            } else if (isinf(x)) {
                found.inf += count;
            } else if (count) {
                double weighted = (x - centre) * (double)count;
                if (x == 0) found.zeros += count;
                if (x < found.least) found.least = x + 0.0;
                if (x > found.most) found.most = x + 0.0;
                found.total += weighted;
                found.squares += weighted * (x - centre);
            }
        }
    }
    return found;
}

static void bin_counts(int64_t *out, int bins, const int64_t *counts, FloatType type, double low,
                       double high) {
    ALIGNED float tile[TILE];
    EACH_TILE(first, PATTERNS) {
        if (!load_patterns(tile, counts, first, type)) continue;
        for (int i = 0; i < TILE; i++) {
            double x = tile[i], place = (x - low) * (double)bins / (high - low);
            if (x >= low && x <= high)
                out[place < bins - 1 ? (int)place : bins - 1] += counts[first + i];
        }
    }
}
