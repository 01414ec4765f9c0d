"""Builds the native extension; everything else is in pyproject.toml."""

import runpy
import sys
from glob import glob

from setuptools import Extension, setup

# The package itself can't be imported until it is built.
if problem := runpy.run_path("magpy_nb/requirements.py")["problem_with_python"]():
    sys.exit(problem)

# Loops on floats use vectors, and round just where their source says.
ARITHMETIC_FLAGS = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]

setup(
    ext_modules=[
        Extension(
            "magpy_nb._C",
            sources=sorted(glob("magpy_nb/_C/*.c")),
            depends=sorted(glob("magpy_nb/_C/*.h")),
            extra_compile_args=["-O2", "-fvisibility=hidden", *ARITHMETIC_FLAGS],
        )
    ]
)
