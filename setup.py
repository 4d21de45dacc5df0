"""The C extension. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

FLAGS = [
    "-std=gnu11",
    "-O3",
    "-Wall",
    "-Wextra",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # a fused multiply-add on some hosts only would give ranks different bits
]

setup(
    ext_modules=[
        Extension(
            "hvdbind._native",
            sources=sorted(glob("csrc/*.c")),
            depends=sorted(glob("csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x03090000")],
            py_limited_api=True,
            extra_compile_args=FLAGS,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
