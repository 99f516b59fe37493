/* Turning Python's arguments into checked pointers.
 *
 * After a first failure every function here does nothing, so that a caller can take all its
 * arguments and then ask once whether it may run.
 */

typedef struct Held {
    Py_buffer view;
    struct Held *next;
} Held;

/* The buffers of one call, which stay in place until it ends. */
typedef struct {
    Held *held;
    bool failed;
} Call;

enum { READ = 0, WRITE = 1, MAY_BE_NONE = 2 };
#define ANY_COUNT SIZE_MAX

static bool require(Call *call, bool condition, const char *fault) {
    if (!call->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, fault);
        call->failed = true;
    }
    return !call->failed;
}

/* A contiguous buffer of `*count` items. If that is ANY_COUNT, it is set. */
static void *take_buffer(Call *call, PyObject *object, int use, size_t item_size, size_t *count) {
    if (call->failed || (use & MAY_BE_NONE && object == Py_None)) return NULL;
    Held *held = PyMem_Malloc(sizeof *held);
    if (!held) PyErr_NoMemory();
    int flags = use & WRITE ? PyBUF_WRITABLE : PyBUF_SIMPLE;
    if (!held || PyObject_GetBuffer(object, &held->view, flags) < 0) {
        PyMem_Free(held);
        call->failed = true;
        return NULL;
    }
    held->next = call->held;
    call->held = held;
    size_t bytes = (size_t)held->view.len;
    if (*count == ANY_COUNT) *count = bytes / item_size;
    require(call, bytes % item_size == 0 && bytes / item_size == *count,
            "a buffer has the wrong length");
    return held->view.buf;
}

/* For counts, scales and tables, which the loops index as C arrays. */
static void *take_array(Call *call, PyObject *object, int use, size_t item_size, size_t *count) {
    void *items = take_buffer(call, object, use, item_size, count);
    require(call, (uintptr_t)items % item_size == 0, "an array is not aligned");
    return items;
}

static FloatType take_float_type(Call *call, int number) {
    require(call, number == F32 || number == F16 || number == BF16, "unknown float type");
    return (FloatType)number;
}

/* The counts of a histogram from `least` to `most`. Sets `*bins` to their number. */
static int64_t *take_bins(Call *call, PyObject *object, double least, double most, int *bins) {
    size_t count = ANY_COUNT;
    int64_t *counts = take_array(call, object, WRITE, sizeof *counts, &count);
    require(call, count > 0 && count <= INT_MAX && least < most, "there are no such bins");
    *bins = call->failed ? 0 : (int)count;
    return counts;
}

/* A count for each bit pattern of a 16-bit float type. */
static const int64_t *take_pattern_counts(Call *call, PyObject *object, int type) {
    size_t count = PATTERNS;
    require(call, type == F16 || type == BF16, "not a 16-bit float type");
    return take_array(call, object, READ, sizeof(int64_t), &count);
}

/* From a pair of a buffer and a FloatType. */
static Floats take_floats(Call *call, PyObject *pair, int use, size_t count) {
    Floats floats = {NULL, F32, count};
    PyObject *buffer;
    int type;
    if (use & MAY_BE_NONE && pair == Py_None) return floats;
    if (!require(call, PyTuple_Check(pair), "floats are a buffer and a type")) return floats;
    if (!PyArg_ParseTuple(pair, "Oi", &buffer, &type)) {
        call->failed = true;
        return floats;
    }
    floats.type = take_float_type(call, type);
    floats.data = take_buffer(call, buffer, use & WRITE, type == F32 ? 4 : 2, &floats.count);
    return floats;
}

/* From a tuple of (floats, weight[, threshold, ties_end, keep, rescale]). The caller frees it. */
static Term *take_terms(Call *call, PyObject *items, size_t count) {
    Py_ssize_t length = PyTuple_Size(items);
    if (!require(call, length > 0, "there are no terms")) return NULL;
    Term *terms = PyMem_Calloc((size_t)length, sizeof *terms);
    if (!terms) {
        call->failed = true;
        return (Term *)PyErr_NoMemory();
    }
    for (Py_ssize_t k = 0; k < length; k++) {
        PyObject *item = PyTuple_GetItem(items, k), *floats, *keep = Py_None;
        Py_ssize_t ties_end = 0;
        Term *term = &terms[k];
        if (!require(call, PyTuple_Check(item), "a term is a tuple")) break;
        if (!PyArg_ParseTuple(item, "Of|fnOf", &floats, &term->weight, &term->threshold, &ties_end,
                              &keep, &term->rescale)) {
            call->failed = true;
            break;
        }
        term->values = take_floats(call, floats, READ, count);
        term->keep = take_buffer(call, keep, MAY_BE_NONE, 1, &count);
        term->ties_end = ties_end < 0 ? 0 : (size_t)ties_end;
    }
    return terms;
}

/* The packed rows that hold `count` codes in all. */
static Codes take_codes(Call *call, PyObject *packed, Py_ssize_t rows, int bits, int high_first,
                        size_t count) {
    Codes codes = {NULL, (size_t)rows, 0, ANY_COUNT, bits, high_first};
    require(call, bits >= 1 && bits <= 8 && !(high_first && 8 % bits), "unknown packing");
    if (!require(call, rows > 0 && count % codes.rows == 0, "the rows are not whole")) return codes;
    codes.columns = count / codes.rows;
    codes.bytes = take_buffer(call, packed, READ, codes.rows, &codes.row_bytes);
    uint64_t needed = ((uint64_t)codes.columns * (uint64_t)bits + 7) / 8;
    require(call, needed <= codes.row_bytes, "a row has too few codes");
    return codes;
}

static BlockFormat take_format(Call *call, int type) {
    static const BlockFormat formats[] = {
        {Q4_0, 32, 18, true},   {Q4_1, 32, 20, true},   {Q5_0, 32, 22, true},
        {Q5_1, 32, 24, true},   {Q8_0, 32, 34, true},   {Q2_K, 256, 84, false},
        {Q3_K, 256, 110, false}, {Q4_K, 256, 144, true}, {Q5_K, 256, 176, true},
        {Q6_K, 256, 210, true},
    };
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if ((int)formats[i].type == type) return formats[i];
    require(call, false, "unknown block type");
    return formats[0];
}

static uint8_t *take_blocks(Call *call, PyObject *object, int use, BlockFormat format,
                            size_t values) {
    size_t count = values / format.values;
    require(call, values % format.values == 0, "the values do not fill their blocks");
    return take_buffer(call, object, use, format.bytes, &count);
}

/* Let go of the buffers. Returns whether the call ran. */
static bool finish(Call *call) {
    while (call->held) {
        Held *held = call->held;
        call->held = held->next;
        PyBuffer_Release(&held->view);
        PyMem_Free(held);
    }
    return !call->failed;
}
