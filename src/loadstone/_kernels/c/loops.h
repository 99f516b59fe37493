/* Every loop. Each width's file defines its vector operations, then includes this one. */

#include "tiles.h"

#include "dequantize.h"
#include "ggml_decode.h"
#include "ggml_encode.h"
#include "merging.h"
#include "sums.h"

const Kernels KERNELS = {
    KERNELS_NAME, cast, weighted_sum, add_tasks, count_magnitudes, unpack, dequantize,
    products, summarize, compare, count_patterns, count_bins, decode, encode,
};
