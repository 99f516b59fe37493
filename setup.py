"""The optional C extension. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("src/loadstone/_kernels/c")

# Fusing a product with a sum rounds once where NumPy rounds twice, so contraction must be off.
MSVC_FLAGS = ["/std:c11", "/fp:precise"]
GNU_FLAGS = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = MSVC_FLAGS
        else:
            extension.extra_compile_args, extension.libraries = GNU_FLAGS, ["m"]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "loadstone._kernels._native",
            sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # with no compiler, the NumPy forms do the work
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
