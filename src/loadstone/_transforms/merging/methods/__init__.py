"""The merge methods, under mergekit's names."""

from loadstone._transforms.merging.methods import linear, model_stock, spherical, task_vectors

METHODS = {
    method.name: method
    for method in (
        linear.LINEAR,
        spherical.SLERP,
        spherical.NUSLERP,
        task_vectors.TASK_ARITHMETIC,
        task_vectors.TIES,
        task_vectors.DARE_TIES,
        task_vectors.DARE_LINEAR,
        model_stock.MODEL_STOCK,
        linear.PASSTHROUGH,
    )
}
