"""The build hook that compiles every `.pyx` file under `mrtree/`.

Each compiled module has a Python twin, so a build without a C compiler still succeeds: it warns and makes a
pure wheel. Set MRTREE_REQUIRE_KERNEL=1 to make that an error, or MRTREE_PURE=1 to skip compiling.

After editing a `.pyx` file in a checkout, run `python hatch_build.py` to compile in place.
"""

import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
# Exact sums need every float operation rounded by itself, so the compiler may not fuse any.
FLAGS = ("-O2", "-g0", "-ffp-contract=off")


def sources() -> list[Path]:
    """Return the Cython modules, as paths from the root of the project."""
    return sorted(path.relative_to(ROOT) for path in ROOT.glob("mrtree/**/*.pyx"))


def compile_module(source: Path, into: Path, flags: Sequence[str] = FLAGS) -> Path:
    """Compile one Cython module, and return where it is: at its package's path below `into`."""
    from Cython.Build import cythonize
    from setuptools import Distribution, Extension

    os.chdir(ROOT)
    name = ".".join(source.with_suffix("").parts)
    extension = Extension(name, [str(source)], [str(ROOT / source.parent)], extra_compile_args=list(flags))
    with tempfile.TemporaryDirectory() as scratch:
        modules = cythonize([extension], build_dir=scratch, language_level=3, quiet=True)
        command = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
        command.build_lib, command.build_temp = str(into), scratch
        command.ensure_finalized()
        command.run()
    return into / source.with_suffix(SUFFIX)


def compile_all(into: Path, flags: Sequence[str] = FLAGS) -> list[Path]:
    """Compile every Cython module side by side, and return where they are."""
    sys.path.insert(0, str(ROOT))
    import hatch_build  # Hatch loads this file under a name that other processes cannot import

    with ProcessPoolExecutor(min(len(sources()), os.cpu_count() or 1) or 1, get_context("fork")) as pool:
        return list(pool.map(partial(hatch_build.compile_module, into=into, flags=flags), sources()))


def is_built_in_place() -> bool:
    """Return whether every module in the checkout was compiled after the last edit to any Cython source."""
    texts = Path(__file__), *ROOT.glob("mrtree/**/*.pyx"), *ROOT.glob("mrtree/**/*.pxi")
    edited = max(path.stat().st_mtime for path in texts)
    built = [ROOT / source.with_suffix(SUFFIX) for source in sources()]
    return all(path.exists() and path.stat().st_mtime > edited for path in built)


def install_in_place(built: Sequence[Path], base: Path) -> None:
    """Move compiled modules beside their sources. A process that has the old one open keeps it."""
    for path in built:
        (target := ROOT / path.relative_to(base)).unlink(missing_ok=True)
        shutil.move(path, target)


class KernelHook(BuildHookInterface):
    """Adds the compiled modules to a wheel, or puts them in the checkout for an editable install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="mrtree-build-"))
        if os.environ.get("MRTREE_PURE", "0") not in ("", "0"):
            return
        if version == "editable" and is_built_in_place():
            return
        try:
            built = compile_all(self._scratch)
        except Exception as error:
            if os.environ.get("MRTREE_REQUIRE_KERNEL"):
                raise
            self.app.display_warning(f"mrtree will run in pure Python; its kernel did not compile: {error}")
            return
        if version == "editable":
            install_in_place(built, self._scratch)
        else:
            build_data["force_include"] |= {str(path): str(path.relative_to(self._scratch)) for path in built}
            build_data |= {"pure_python": False, "infer_tag": True}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        install_in_place(compile_all(Path(folder)), Path(folder))
