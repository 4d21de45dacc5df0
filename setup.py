"""The C extension. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

FLAGS = [
    "-std=gnu11",
    "-O3",
    "-Wall",
    "-Wextra",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # a fused multiply-add on some hosts only would give ranks different bits
]
PARTS = ["arena", "collectives", "kernels", "log", "steps"]

setup(
    ext_modules=[
        Extension(
            "hvdbind._native",
            sources=["csrc/module.c", *(f"csrc/{part}.c" for part in PARTS)],
            depends=[f"csrc/{part}.h" for part in PARTS],
            define_macros=[("Py_LIMITED_API", "0x03090000")],
            py_limited_api=True,
            extra_compile_args=FLAGS,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
