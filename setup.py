"""Builds the native extension; everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

if sys.implementation.name != "cpython" or sys.version_info[:2] not in ((3, 11), (3, 12)):
    sys.exit(f"magpy_nb needs CPython 3.11 or 3.12, and this is {sys.version.split()[0]}.")

setup(
    ext_modules=[
        Extension(
            "magpy_nb._C",
            sources=sorted(glob("magpy_nb/_C/*.c")),
            depends=sorted(glob("magpy_nb/_C/*.h")),
            extra_compile_args=["-O2", "-fvisibility=hidden"],
        )
    ]
)
