"""Builds the Cython kernels. Everything else is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("src/fastpart")

# Most kernels walk raw pointers, which Cython's own bounds checks cannot see, so the sanitizers join them.
CHECKED = os.environ.get("FASTPART_CHECKED") == "1"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=undefined"] if CHECKED else []
OPTIMIZE = ["-O0", "-g1"] if CHECKED else [os.environ.get("FASTPART_OPTIMIZE", "-O3"), "-g0"]
# Java's integers wrap and its floats never fuse a multiply with an add.
SEMANTICS = ["-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]

extensions = [
    Extension(
        ".".join(source.relative_to("src").with_suffix("").parts),
        [source.as_posix()],
        include_dirs=[numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
        ],
        extra_compile_args=[*OPTIMIZE, *SEMANTICS, *SANITIZE],
        extra_link_args=SANITIZE,
    )
    for source in sorted(PACKAGE.rglob("*.pyx"))
]
BUILD = "build/checked" if CHECKED else "build/release"

setup(
    ext_modules=cythonize(
        extensions,
        build_dir=BUILD,
        include_path=["src"],
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,
        },
    ),
    options={"build": {"build_base": BUILD}, "build_ext": {"parallel": os.cpu_count()}},
)
