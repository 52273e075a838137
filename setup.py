"""Build the Cython kernels. Everything else is declared in pyproject.toml."""

import sys

from Cython.Build import cythonize
from setuptools import Extension, setup

FLAGS = ["/O2"] if sys.platform == "win32" else ["-O3", "-fno-math-errno"]

setup(
    ext_modules=cythonize(
        [Extension("*", ["src/rankwise/**/*.pyx"], extra_compile_args=FLAGS)],
        include_path=["src"],
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "initializedcheck": False,
        },
    ),
    options={"build_ext": {"parallel": True}},
)
