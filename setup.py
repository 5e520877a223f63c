"""Builds the native CPU core. Everything else about the package is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

PACKAGE = Path("riffle8/backends/cpu")
build = runpy.run_path(str("src" / PACKAGE / "build.py"))


class BuildCore(build_ext):
    """The core is a plain shared library. If it cannot be built, the reason is installed."""

    def run(self) -> None:
        folder = Path("src" if self.inplace or self.editable_mode else self.build_lib) / PACKAGE
        folder.mkdir(parents=True, exist_ok=True)
        library, failure = folder / build["LIBRARY"], folder / build["FAILURE"]
        failure.unlink(missing_ok=True)
        try:
            build["compile_library"](library)
        except build["BuildError"] as error:
            library.unlink(missing_ok=True)
            failure.write_text(str(error))
            self.warn(f"riffle8 will run without its native CPU core: {error}")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class PlatformWheel(bdist_wheel):
    """The core uses neither Python's interface nor torch's, so one wheel serves every version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("riffle8.backends.cpu.libriffle8", sources=[])],
    cmdclass={"build_ext": BuildCore, "bdist_wheel": PlatformWheel},
)
