"""The globals that `scan` takes for constructors of plain data.

This is a list of its own, not the readers' vocabulary: they also make sense of calls, such as
Paddle's use of `eval`, that Python would run on any argument.
"""

from __future__ import annotations

from loadstone._dtypes import DTYPES
from loadstone._formats.torch.storages import CLASSES, CLASSIC

_TENSORS = " ".join(f"{kind}Tensor" for kind in CLASSIC)
_BY_MODULE = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list long object range set "
    "slice str tuple unicode xrange",
    "_codecs": "encode",
    "collections": "Counter OrderedDict defaultdict deque",
    "copyreg": "__newobj__ _reconstructor",
    "numpy": "dtype ndarray",
    "numpy.core numpy._core": "multiarray._reconstruct multiarray.scalar numeric._frombuffer",
    "ml_dtypes torch": " ".join(DTYPES),
    "torch": "Size Tensor device float4_e2m1fn_x2 bits8 bits16 bits1x8 bits2x4 bits4x2 "
    "qint8 qint32 quint8 quint4x2 quint2x4 per_tensor_affine per_tensor_symmetric "
    "per_channel_affine per_channel_symmetric per_channel_affine_float_qparams "
    "nn.parameter.Parameter autograd.variable.Variable autograd.Variable tensor.Tensor "
    "serialization._get_layout storage.TypedStorage",
    "torch torch.cuda torch.sparse torch.cuda.sparse": _TENSORS,
    "torch._tensor torch.tensor": "_rebuild_from_type _rebuild_from_type_v2",
    "torch._utils": "_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter "
    "_rebuild_parameter_with_state _rebuild_qtensor _rebuild_sparse_tensor "
    "_rebuild_sparse_csr_tensor _rebuild_nested_tensor _rebuild_meta_tensor_no_storage "
    "_rebuild_wrapper_subclass _rebuild_device_tensor_from_cpu_tensor "
    "_rebuild_device_tensor_from_numpy _rebuild_xla_tensor",
    "torch.jit._pickle": "build_intlist build_doublelist build_boollist build_tensorlist "
    "restore_type_tag",
    "torch.distributed.checkpoint": "filesystem._StorageInfo metadata.Metadata "
    "metadata.MetadataIndex metadata.StorageMeta metadata.TensorProperties "
    "metadata.TensorStorageMetadata metadata.BytesStorageMetadata metadata.ChunkStorageMetadata "
    "metadata._MEM_FORMAT_ENCODING",
    "pathlib pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
}

KNOWN = CLASSES | {
    f"{module}.{name}"
    for modules, names in _BY_MODULE.items()
    for module in modules.split()
    for name in names.split()
}
