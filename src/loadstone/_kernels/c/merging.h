/* The loops of _codecs/merging.py. */

static Losses weighted_sum(Floats out, const Term *terms, size_t count, float divisor) {
    ALIGNED float total[TILE], tile[TILE];
    Losses losses = {0};
    EACH_TILE(at, out.count) {
        float weight = terms[0].weight;
        load_tile(total, terms[0].values, at);
        EACH_VECTOR(i) store(total + i, load(total + i) * weight);
        for (size_t k = 1; k < count; k++) {
            weight = terms[k].weight;
            load_tile(tile, terms[k].values, at);
            EACH_VECTOR(i) store(total + i, load(total + i) + load(tile + i) * weight);
        }
        if (divisor != 1) EACH_VECTOR(i) store(total + i, load(total + i) / divisor);
        EACH_VECTOR(i) store(total + i, canonical(load(total + i)));
        store_tile(out, at, total, &losses);
    }
    return losses;
}

static void count_magnitudes(int64_t *counts, Floats values, Floats base, int prefix) {
    ALIGNED float tile[TILE], origin[TILE];
    ALIGNED int32_t patterns[TILE];
    EACH_TILE(at, values.count) {
        int count = (int)in_tile(at, values.count);
        load_tile(tile, values, at);
        if (base.data) {
            load_tile(origin, base, at);
            subtract_tile(tile, origin);
        }
        EACH_VECTOR(i) store(patterns + i, canonical(magnitude(load(tile + i))));
        if (prefix < 0) {
            for (int i = 0; i < count; i++) counts[patterns[i] >> 16]++;
            continue;
        }
        EACH_VECTOR(i) {
            if (!any(MASK(bits_of(load(patterns + i)) >> 16 == prefix))) continue;
            for (int k = i; k < i + WIDTH && k < count; k++)
                if (patterns[k] >> 16 == prefix) counts[patterns[k] & 0xFFFF]++;
        }
    }
}

/* A task's difference from the base: trimmed, rescaled and weighted. */
static void load_term(float *tile, const Term *task, const float *origin, size_t at) {
    static const uint8_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float threshold = task->threshold, rescale = task->rescale, weight = task->weight;
    int ties = task->ties_end > at ? (int)in_tile(at, task->ties_end) : 0;
    load_tile(tile, task->values, at);
    subtract_tile(tile, origin);
    if (task->keep) {
        uint8_t keep[TILE] = {0};
        memcpy(keep, task->keep + at, in_tile(at, task->values.count));
        EACH_VECTOR(i) store(tile + i, only(MASK(load_u8(keep + i) != 0), load(tile + i)));
    }
    EACH_VECTOR(i) {
        vfloat delta = load(tile + i), size = magnitude(delta);
        vint late = MASK(load_u8(lanes) >= ties - i);
        vint dropped = MASK(size < threshold) | (MASK(size == threshold) & late);
        store(tile + i, only(~dropped, delta) * rescale * weight);
    }
}

/* The terms of one sign, and their weights. */
typedef struct {
    float total[TILE], weights[TILE];
} Side;

INLINE void add_to_side(Side *side, int i, vint agrees, vfloat term, vfloat weight) {
    store(side->total + i, load(side->total + i) + only(agrees, term));
    store(side->weights + i, load(side->weights + i) + only(agrees, weight));
}

static Losses add_tasks(Floats out, Floats base, const Term *tasks, size_t count, bool elect,
                        bool normalize, float scale) {
    ALIGNED float origin[TILE], tile[TILE];
    /* Summing both signs as the tasks go by takes one pass, however many there are. */
    ALIGNED struct { Side all, positive, negative; } sums;
    Losses losses = {0};
    EACH_TILE(at, out.count) {
        load_tile(origin, base, at);
        memset(&sums, 0, elect ? sizeof sums : sizeof sums.all);
        for (size_t k = 0; k < count; k++) {
            vfloat weight = splat(tasks[k].weight);
            load_term(tile, &tasks[k], origin, at);
            EACH_VECTOR(i) {
                vfloat term = load(tile + i);
                add_to_side(&sums.all, i, splat_int(-1), term, weight);
                if (!elect) continue;
                add_to_side(&sums.positive, i, ~MASK(term <= 0), term, weight);
                add_to_side(&sums.negative, i, ~MASK(term >= 0), term, weight);
            }
        }
        EACH_VECTOR(i) {
            vfloat total = load(sums.all.total + i), divisor = load(sums.all.weights + i);
            if (elect) {
                vint up = MASK(total >= 0);
                total = choose(up, load(sums.positive.total + i), load(sums.negative.total + i));
                divisor =
                    choose(up, load(sums.positive.weights + i), load(sums.negative.weights + i));
            }
            if (normalize) total /= choose(MASK(divisor == 0), splat(1), divisor);
            store(tile + i, canonical(load(origin + i) + total * scale));
        }
        store_tile(out, at, tile, &losses);
    }
    return losses;
}
