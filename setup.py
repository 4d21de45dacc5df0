"""The compiled core, and a start-up file for `hvdrun --as-torch`. The rest is in pyproject.toml.

CXX and CXXFLAGS choose the compiler and add flags. CXXFLAGS=-O0 gives a quick build of a slow core.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import LinkError

FLAGS = [
    "-std=c++17",
    "-Wall",
    "-Wextra",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-plt",  # an op makes about a hundred calls to Python's API
    "-ffp-contract=off",  # a fused multiply-add on some hosts only would give ranks different bits
]
GIVEN_FLAGS = os.environ.get("CXXFLAGS", "").split()
# Conda and the distributions set -O2 for everything, at which GCC leaves the kernels scalar.
if not {"-O0", "-O1", "-Og"}.intersection(GIVEN_FLAGS):
    FLAGS.append("-O3")
if not GIVEN_FLAGS:
    FLAGS.append("-g0")  # Python's own flags often have -g, which slows the build

# A framework may load a libstdc++ that is older than the compiler's. libgcc stays shared, since
# Python ends a thread by unwinding its stack with that one.
OWN_RUNTIME = ["-static-libstdc++", "-Wl,--exclude-libs,ALL", "-Wl,--gc-sections"]
# Templates of the standard library are exported in spite of -fvisibility, and a framework's
# copies of them would replace ours.
EXPORTS = "{ global: PyInit__native; local: *; };"
# The kernels are slow to compile, and nothing gains from inlining them.
KERNELS = "csrc/base/kernels.cpp"

# Python runs this as it starts, with `sitedir` naming the folder that it is installed in. So the
# hook is found even where a script has replaced PYTHONPATH, and under -E and -I.
STARTUP_LINE = (
    'import os, sys; os.environ.get("HVDBIND_AS_TORCH", "").strip() in ("", "0") or '
    'sys.path.insert(0, os.path.join(sitedir, "hvdbind", "runner", "startup"))\n'
)


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            Path(self.build_lib, "hvdbind.pth").write_text(STARTUP_LINE)


class BuildCore(build_ext):
    """Compiles the kernels and, at the same time, all other sources as one unit.

    One unit lets the compiler inline across files with no plugin for the linker, and parse the
    standard headers once. So a name that is local to a file must be unique in its namespace.
    """

    def build_extension(self, extension: Extension) -> None:
        exports = self.write("exports.map", EXPORTS)
        extension.extra_link_args = ["-pthread", f"-Wl,--version-script={exports}"]
        if self.can_link_with(OWN_RUNTIME):
            extension.extra_link_args += OWN_RUNTIME
        else:
            self.warn("This compiler has no static libstdc++, so the core uses the shared one.")
        compile_in_turn = self.compiler.compile

        def compile_as_units(sources: list[str], **options: Any) -> list[str]:
            joined = (os.path.relpath(path, "csrc") for path in sources if path != KERNELS)
            core = self.write("core.cpp", "".join(f'#include "{path}"\n' for path in joined))
            units = [[core], [KERNELS]]
            with ThreadPoolExecutor() as pool:
                compiled = pool.map(partial(compile_in_turn, **options), units)
                return [path for (path,) in compiled]

        self.compiler.compile = compile_as_units
        super().build_extension(extension)

    def can_link_with(self, flags: list[str]) -> bool:
        probe = self.write("probe.cpp", "int* probe() { return new int; }\n")
        objects = self.compiler.compile([probe], output_dir=self.build_temp)
        try:
            self.compiler.link_shared_object(
                objects, f"{probe}.so", extra_postargs=flags, target_lang="c++"
            )
        except LinkError:
            return False
        return True

    def write(self, name: str, text: str) -> str:
        path = Path(self.build_temp, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return str(path)


setup(
    ext_modules=[
        Extension(
            "hvdbind._native",
            sources=sorted(glob("csrc/*/*.cpp")),
            depends=[*sorted(glob("csrc/*/*.h")), "setup.py"],
            include_dirs=["csrc"],
            define_macros=[("Py_LIMITED_API", "0x03090000")],
            py_limited_api=True,
            extra_compile_args=FLAGS,
        ),
    ],
    cmdclass={"build_ext": BuildCore, "build_py": BuildPackage},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
