/* loadstone._kernels._native: checks the arguments, and runs a loop without the GIL.
 * _native.pyi has the signatures.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

#include "arguments.h"

static const Kernels *available[3];  /* widest first */
static int available_count;
static const Kernels *active;

/* Run a statement on `kernels` if the arguments were sound, and release their buffers. */
#define RUN(call, statement)                 \
    do {                                     \
        const Kernels *kernels = active;     \
        if (!(call).failed) {                \
            Py_BEGIN_ALLOW_THREADS           \
            statement;                       \
            Py_END_ALLOW_THREADS             \
        }                                    \
        finish(&(call));                     \
    } while (0)

static PyObject *losses_of(Call call, Losses losses) {
    if (call.failed) return NULL;
    return Py_BuildValue("LLL", (long long)losses.overflowed, (long long)losses.flushed,
                         (long long)losses.nonzero);
}

static PyObject *summary_of(Call call, Summary found) {
    if (call.failed) return NULL;
    return Py_BuildValue("LLLdddd", (long long)found.nan, (long long)found.inf,
                         (long long)found.zeros, found.least, found.most, found.total,
                         found.squares);
}

static PyObject *none_of(Call call) { return call.failed ? NULL : Py_NewRef(Py_None); }

static PyObject *py_cast(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    if (!PyArg_ParseTuple(args, "OO", &target, &source)) return NULL;
    Call call = {0};
    Losses losses = {0};
    Floats out = take_floats(&call, target, WRITE, ANY_COUNT);
    Floats values = take_floats(&call, source, READ, out.count);
    RUN(call, losses = kernels->cast(out, values));
    return losses_of(call, losses);
}

static PyObject *py_weighted_sum(PyObject *module, PyObject *args) {
    PyObject *target, *items;
    float divisor;
    if (!PyArg_ParseTuple(args, "OO!f", &target, &PyTuple_Type, &items, &divisor)) return NULL;
    Call call = {0};
    Losses losses = {0};
    Floats out = take_floats(&call, target, WRITE, ANY_COUNT);
    Term *terms = take_terms(&call, items, out.count);
    size_t count = (size_t)PyTuple_Size(items);
    RUN(call, losses = kernels->weighted_sum(out, terms, count, divisor));
    PyMem_Free(terms);
    return losses_of(call, losses);
}

static PyObject *py_add_tasks(PyObject *module, PyObject *args) {
    PyObject *target, *origin, *items;
    int elect, normalize;
    float scale;
    if (!PyArg_ParseTuple(args, "OOO!ppf", &target, &origin, &PyTuple_Type, &items, &elect,
                          &normalize, &scale))
        return NULL;
    Call call = {0};
    Losses losses = {0};
    Floats out = take_floats(&call, target, WRITE, ANY_COUNT);
    Floats base = take_floats(&call, origin, READ, out.count);
    Term *tasks = take_terms(&call, items, out.count);
    size_t count = (size_t)PyTuple_Size(items);
    RUN(call, losses = kernels->add_tasks(out, base, tasks, count, elect, normalize, scale));
    PyMem_Free(tasks);
    return losses_of(call, losses);
}

static PyObject *py_count_magnitudes(PyObject *module, PyObject *args) {
    PyObject *target, *source, *origin;
    int prefix;
    if (!PyArg_ParseTuple(args, "OOOi", &target, &source, &origin, &prefix)) return NULL;
    Call call = {0};
    size_t bins = PATTERNS;
    int64_t *counts = take_array(&call, target, WRITE, sizeof *counts, &bins);
    Floats values = take_floats(&call, source, READ, ANY_COUNT);
    Floats base = take_floats(&call, origin, MAY_BE_NONE, values.count);
    RUN(call, kernels->count_magnitudes(counts, values, base, prefix));
    return none_of(call);
}

static PyObject *py_unpack(PyObject *module, PyObject *args) {
    PyObject *target, *packed;
    Py_ssize_t rows;
    int bits, high_first;
    if (!PyArg_ParseTuple(args, "OOnip", &target, &packed, &rows, &bits, &high_first)) return NULL;
    Call call = {0};
    size_t count = ANY_COUNT;
    uint8_t *out = take_buffer(&call, target, WRITE, 1, &count);
    Codes codes = take_codes(&call, packed, rows, bits, high_first, count);
    RUN(call, kernels->unpack(out, codes));
    return none_of(call);
}

static void check_groups(Call *call, Scaling scaling, size_t columns) {
    if (call->failed) return;
    if (!scaling.group_of) {
        size_t size = scaling.group_size;
        require(call, size && (columns + size - 1) / size <= scaling.groups, "too few groups");
        return;
    }
    for (size_t i = 0; i < columns; i++)
        require(call, (size_t)scaling.group_of[i] < scaling.groups, "a column has no such group");
}

static PyObject *py_dequantize(PyObject *module, PyObject *args) {
    PyObject *target, *packed, *table, *zeros, *scales, *biases, *group_of;
    Py_ssize_t rows, group_size;
    int bits, high_first, product_type;
    Scaling scaling = {0};
    if (!PyArg_ParseTuple(args, "OOnipOOOOOnfi", &target, &packed, &rows, &bits, &high_first,
                          &table, &zeros, &scales, &biases, &group_of, &group_size,
                          &scaling.factor, &product_type))
        return NULL;
    Call call = {0};
    Losses losses = {0};
    Floats out = take_floats(&call, target, WRITE, ANY_COUNT);
    Codes codes = take_codes(&call, packed, rows, bits, high_first, out.count);
    size_t entries = call.failed ? 0 : (size_t)1 << bits, fields = ANY_COUNT;
    scaling.table = take_array(&call, table, MAY_BE_NONE, sizeof(float), &entries);
    scaling.scales = take_array(&call, scales, READ, sizeof(float), &fields);
    scaling.zeros = take_array(&call, zeros, MAY_BE_NONE, sizeof(float), &fields);
    scaling.biases = take_array(&call, biases, MAY_BE_NONE, sizeof(float), &fields);
    scaling.group_of = take_array(&call, group_of, MAY_BE_NONE, sizeof(int32_t), &codes.columns);
    scaling.product_type = take_float_type(&call, product_type);
    scaling.groups = call.failed ? 0 : fields / codes.rows;
    scaling.group_size = group_size < 0 ? 0 : (size_t)group_size;
    check_groups(&call, scaling, codes.columns);
    RUN(call, losses = kernels->dequantize(out, codes, scaling));
    return losses_of(call, losses);
}

static PyObject *py_products(PyObject *module, PyObject *args) {
    PyObject *first, *second, *origin;
    if (!PyArg_ParseTuple(args, "OOO", &first, &second, &origin)) return NULL;
    Call call = {0};
    double sums[3] = {0};
    Floats a = take_floats(&call, first, READ, ANY_COUNT);
    Floats b = take_floats(&call, second, READ, a.count);
    Floats base = take_floats(&call, origin, MAY_BE_NONE, a.count);
    RUN(call, kernels->products(sums, a, b, base));
    return call.failed ? NULL : Py_BuildValue("ddd", sums[0], sums[1], sums[2]);
}

static PyObject *py_summarize(PyObject *module, PyObject *args) {
    PyObject *source;
    double centre;
    if (!PyArg_ParseTuple(args, "Od", &source, &centre)) return NULL;
    Call call = {0};
    Summary found = {0};
    Floats values = take_floats(&call, source, READ, ANY_COUNT);
    RUN(call, found = kernels->summarize(values, centre));
    return summary_of(call, found);
}

static PyObject *py_compare(PyObject *module, PyObject *args) {
    PyObject *first, *second;
    double rtol, atol;
    if (!PyArg_ParseTuple(args, "OOdd", &first, &second, &rtol, &atol)) return NULL;
    Call call = {0};
    Comparison found = {0};
    Floats a = take_floats(&call, first, READ, ANY_COUNT);
    Floats b = take_floats(&call, second, READ, a.count);
    require(&call, !(atol < 0), "a tolerance is negative");  /* the padding would mismatch */
    RUN(call, found = kernels->compare(a, b, rtol, atol));
    if (call.failed) return NULL;
    return Py_BuildValue("LLLdddddd", (long long)found.unlike, (long long)found.changed,
                         (long long)found.mismatched, found.max_abs, found.max_rel, found.aa,
                         found.ab, found.bb, found.squared_error);
}

static PyObject *py_count_patterns(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    int wide;
    if (!PyArg_ParseTuple(args, "OOp", &target, &source, &wide)) return NULL;
    Call call = {0};
    size_t bins = wide ? PATTERNS : 256, count = ANY_COUNT;
    int64_t *counts = take_array(&call, target, WRITE, sizeof *counts, &bins);
    const uint8_t *values = take_buffer(&call, source, READ, wide ? 2 : 1, &count);
    RUN(call, kernels->count_patterns(counts, values, count, wide));
    return none_of(call);
}

static PyObject *py_add_counts(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    if (!PyArg_ParseTuple(args, "OO", &target, &source)) return NULL;
    Call call = {0};
    size_t count = ANY_COUNT;
    int64_t *counts = take_array(&call, target, WRITE, sizeof *counts, &count);
    const int64_t *more = take_array(&call, source, READ, sizeof *more, &count);
    RUN(call, kernels->add_counts(counts, more, count));
    return none_of(call);
}

static PyObject *py_summarize_counts(PyObject *module, PyObject *args) {
    PyObject *source;
    int type;
    double centre;
    if (!PyArg_ParseTuple(args, "Oid", &source, &type, &centre)) return NULL;
    Call call = {0};
    Summary found = {0};
    const int64_t *counts = take_pattern_counts(&call, source, type);
    RUN(call, found = kernels->summarize_counts(counts, (FloatType)type, centre));
    return summary_of(call, found);
}

static PyObject *py_bin_counts(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    int type, bins;
    double least, most;
    if (!PyArg_ParseTuple(args, "OOidd", &target, &source, &type, &least, &most)) return NULL;
    Call call = {0};
    int64_t *out = take_bins(&call, target, least, most, &bins);
    const int64_t *counts = take_pattern_counts(&call, source, type);
    RUN(call, kernels->bin_counts(out, bins, counts, (FloatType)type, least, most));
    return none_of(call);
}

static PyObject *py_count_bins(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    double least, most;
    if (!PyArg_ParseTuple(args, "OOdd", &target, &source, &least, &most)) return NULL;
    Call call = {0};
    int bins;
    int64_t *counts = take_bins(&call, target, least, most, &bins);
    Floats values = take_floats(&call, source, READ, ANY_COUNT);
    RUN(call, kernels->count_bins(counts, bins, values, least, most));
    return none_of(call);
}

static PyObject *py_decode(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    int type;
    if (!PyArg_ParseTuple(args, "OOi", &target, &source, &type)) return NULL;
    Call call = {0};
    Losses losses = {0};
    BlockFormat format = take_format(&call, type);
    Floats out = take_floats(&call, target, WRITE, ANY_COUNT);
    const uint8_t *blocks = take_blocks(&call, source, READ, format, out.count);
    RUN(call, losses = kernels->decode(out, blocks, format));
    return losses_of(call, losses);
}

static PyObject *py_encode(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    int type;
    if (!PyArg_ParseTuple(args, "OOi", &target, &source, &type)) return NULL;
    Call call = {0};
    bool fits = false;
    BlockFormat format = take_format(&call, type);
    Floats values = take_floats(&call, source, READ, ANY_COUNT);
    uint8_t *blocks = take_blocks(&call, target, WRITE, format, values.count);
    require(&call, format.encodable, "the block type has no encoder");
    RUN(call, fits = kernels->encode(blocks, values, format));
    return call.failed ? NULL : PyBool_FromLong(fits);
}

static PyObject *py_widths(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(available_count);
    for (int i = 0; names && i < available_count; i++) {
        PyObject *name = PyUnicode_FromString(available[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *py_use(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = 0; i < available_count; i++) {
        if (strcmp(name, available[i]->name) == 0) {
            active = available[i];
            return Py_NewRef(Py_None);
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor has no width called %s", name);
}

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(cast),           FUNCTION(weighted_sum), FUNCTION(add_tasks),
    FUNCTION(count_magnitudes), FUNCTION(unpack),     FUNCTION(dequantize),
    FUNCTION(products),       FUNCTION(summarize),    FUNCTION(compare),
    FUNCTION(count_patterns), FUNCTION(add_counts),   FUNCTION(summarize_counts),
    FUNCTION(bin_counts),     FUNCTION(count_bins),   FUNCTION(decode),
    FUNCTION(encode),         FUNCTION(widths),       FUNCTION(use),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
    int count = 0;
#if defined(HAS_X86_WIDTHS)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        available[count++] = &avx512_kernels;
    /* Every processor with AVX2 also has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2")) available[count++] = &avx2_kernels;
#elif defined(HAS_NEON_WIDTH)
    available[count++] = &neon_kernels;
#endif
    available[count++] = &plain_kernels;
    available_count = count;
    active = available[0];
    return PyModule_Create(&definition);
}
