/* Every loop. Each width's file defines its vector operations, then includes this one. */

#include "tiles.h"

#include "dequantize.h"
#include "ggml_decode.h"
#include "ggml_encode.h"
#include "merging.h"
#include "patterns.h"
#include "sums.h"

const Kernels KERNELS = {
    KERNELS_NAME, cast, weighted_sum, add_tasks, count_magnitudes, unpack, dequantize,
    products, summarize, compare, count_bins, count_patterns, add_counts, summarize_counts,
    bin_counts, decode, encode,
};
