/* The loops of _codecs/sums.py. */

/* Value i goes to lane i % SUM_LANES at every width. */
typedef struct {
    double lanes[SUM_LANES];
} Sum;

#define EACH_LANE_GROUP(lane) for (int lane = 0; lane < SUM_LANES; lane += DOUBLE_WIDTH)
#define EACH_IN_LANE(i, lane) for (int i = lane; i < TILE; i += SUM_LANES)

INLINE vdouble get_lanes(const Sum *sum, int lane) {
    vdouble v;
    memcpy(&v, sum->lanes + lane, sizeof v);
    return v;
}

INLINE void set_lanes(Sum *sum, int lane, vdouble v) { memcpy(sum->lanes + lane, &v, sizeof v); }

static double total_of(const Sum *sum) {
    double total = 0;
    for (int lane = 0; lane < SUM_LANES; lane++) total += sum->lanes[lane];
    return total;
}

static void add_products(Sum sums[3], const float *a, const float *b) {
    EACH_LANE_GROUP(lane) {
        vdouble aa = get_lanes(&sums[0], lane), ab = get_lanes(&sums[1], lane);
        vdouble bb = get_lanes(&sums[2], lane);
        EACH_IN_LANE(i, lane) {
            vdouble x = load_doubles(a + i), y = load_doubles(b + i);
            aa += x * x;
            ab += x * y;
            bb += y * y;
        }
        set_lanes(&sums[0], lane, aa);
        set_lanes(&sums[1], lane, ab);
        set_lanes(&sums[2], lane, bb);
    }
}

static void products(double out[3], Floats a, Floats b, Floats base) {
    ALIGNED float x[TILE], y[TILE], origin[TILE];
    Sum sums[3] = {0};
    EACH_TILE(at, a.count) {
        load_tile(x, a, at);
        load_tile(y, b, at);
        if (base.data) {
            load_tile(origin, base, at);
            subtract_tile(x, origin);
            subtract_tile(y, origin);
        }
        add_products(sums, x, y);
    }
    for (int k = 0; k < 3; k++) out[k] = total_of(&sums[k]);
}

static Summary summarize(Floats values, double centre) {
    ALIGNED float tile[TILE];
    Summary found = {0};
    Sum totals = {0}, squares = {0};
    vfloat low = splat(INFINITY), high = splat(-INFINITY);
    EACH_TILE(at, values.count) {
        size_t count = in_tile(at, values.count);
        vint nan = {0}, finite = {0}, zeros = {0};
        load_tile(tile, values, at);
        for (size_t i = count; i < TILE; i++) tile[i] = INFINITY;  /* which no sum includes */
        EACH_VECTOR(i) {
            vfloat x = load(tile + i), usable = choose(is_finite(x), x, splat(NAN));
            nan -= is_nan(x);
            finite -= is_finite(x);
            zeros -= MASK(x == 0);
            low = lesser(usable, low);
            high = greater(usable, high);
            store(tile + i, usable);
        }
        found.nan += sum_of_lanes(nan);
        found.inf += (int64_t)count - sum_of_lanes(nan + finite);
        found.zeros += sum_of_lanes(zeros);
        EACH_LANE_GROUP(lane) {
            vdouble total = get_lanes(&totals, lane), square = get_lanes(&squares, lane);
            vdouble zero = {0};
            EACH_IN_LANE(i, lane) {
                vdouble x = load_doubles(tile + i);
                vdouble spread = choose_double(LONG_MASK(x == x), x - centre, zero);
                total += spread;
                square += spread * spread;
            }
            set_lanes(&totals, lane, total);
            set_lanes(&squares, lane, square);
        }
    }
    found.least = least(low) + 0.0;
    found.most = greatest(high) + 0.0;
    found.total = total_of(&totals);
    found.squares = total_of(&squares);
    return found;
}

static int64_t sum_of_long_lanes(vlong v) {
    int64_t lanes[DOUBLE_WIDTH], total = 0;
    memcpy(lanes, &v, sizeof v);
    for (int i = 0; i < DOUBLE_WIDTH; i++) total += lanes[i];
    return total;
}

static double greatest_double(vdouble v, double most) {
    double lanes[DOUBLE_WIDTH];
    memcpy(lanes, &v, sizeof v);
    for (int i = 0; i < DOUBLE_WIDTH; i++) most = lanes[i] > most ? lanes[i] : most;
    return most;
}

/* Count the pairs that differ, and zero those that are not finite. */
static void count_changes(Comparison *found, float *a, float *b) {
    vint unlike = {0}, changed = {0};
    EACH_VECTOR(i) {
        vfloat x = load(a + i), y = load(b + i);
        vint finite = is_finite(x) & is_finite(y);
        vint differ = MASK(x != y) & ~(is_nan(x) & is_nan(y));
        unlike -= differ & ~finite;
        changed -= differ & finite;
        store(a + i, only(finite, x));
        store(b + i, only(finite, y));
    }
    found->unlike += sum_of_lanes(unlike);
    found->changed += sum_of_lanes(changed);
}

static double greatest_ratio(const float *a, const float *b, double most) {
    vdouble found = {0};
    for (int i = 0; i < TILE; i += DOUBLE_WIDTH) {
        vdouble y = load_doubles(b + i), ratio = double_magnitude((load_doubles(a + i) - y) / y);
        found = choose_double(LONG_MASK(ratio > found), ratio, found);
    }
    return greatest_double(found, most);
}

static Comparison compare(Floats a, Floats b, double rtol, double atol) {
    ALIGNED float x[TILE], y[TILE];
    Comparison found = {0};
    Sum sums[3] = {0}, squares = {0};
    vdouble max_abs = {0};
    vlong mismatched = {0};
    EACH_TILE(at, a.count) {
        load_tile(x, a, at);
        load_tile(y, b, at);
        count_changes(&found, x, y);
        add_products(sums, x, y);
        /* Division is slow, so only a tile that comes near the record is divided. */
        double near_record = found.max_rel * (1 - 4 * DBL_EPSILON);
        vlong near_it = {0};
        EACH_LANE_GROUP(lane) {
            vdouble square = get_lanes(&squares, lane);
            EACH_IN_LANE(i, lane) {
                vdouble other = load_doubles(y + i), size = double_magnitude(other);
                vdouble error = double_magnitude(load_doubles(x + i) - other);
                square += error * error;
                max_abs = choose_double(LONG_MASK(error > max_abs), error, max_abs);
                mismatched -= LONG_MASK(error > size * rtol + atol);
                near_it |= LONG_MASK(error > size * near_record);
            }
            set_lanes(&squares, lane, square);
        }
        if (sum_of_long_lanes(near_it)) found.max_rel = greatest_ratio(x, y, found.max_rel);
    }
    found.mismatched = sum_of_long_lanes(mismatched);
    found.max_abs = greatest_double(max_abs, 0);
    found.aa = total_of(&sums[0]);
    found.ab = total_of(&sums[1]);
    found.bb = total_of(&sums[2]);
    found.squared_error = total_of(&squares);
    return found;
}

static void count_bins(int64_t *counts, int bins, Floats values, double low, double high) {
    ALIGNED float tile[TILE];
    ALIGNED double places[TILE];
    vdouble zero = {0}, last = zero + (double)(bins - 1), outside = zero - 1.0;
    EACH_TILE(at, values.count) {
        load_tile(tile, values, at);
        for (int i = 0; i < TILE; i += DOUBLE_WIDTH) {
            vdouble x = load_doubles(tile + i), place = (x - low) * (double)bins / (high - low);
            place = choose_double(LONG_MASK(place < last), place, last);
            place = choose_double(LONG_MASK(x >= low) & LONG_MASK(x <= high), place, outside);
            memcpy(places + i, &place, sizeof place);
        }
        for (size_t i = 0, count = in_tile(at, values.count); i < count; i++)
            if (places[i] >= 0) counts[(int)places[i]]++;
    }
}
