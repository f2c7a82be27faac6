"""The build hook, on a project with one small Cython module."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.cli import ROOT

pytest.importorskip("Cython")
pytest.importorskip("hatchling")

PROJECT = """
[project]
name = "mrtree"
version = "1"
[tool.hatch.build]
dev-mode-dirs = ["."]
[tool.hatch.build.targets.wheel.hooks.custom]
"""


@pytest.fixture
def build(tmp_path):
    shutil.copy(ROOT / "hatch_build.py", tmp_path)
    shutil.copy(ROOT / ".gitignore", tmp_path)
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "mrtree").mkdir()
    (tmp_path / "mrtree" / "__init__.py").touch()
    (tmp_path / "mrtree" / "_small.pyx").write_text("answer = 42\n")

    def build(function="build_wheel", **variables):
        code = f"from hatchling.build import {function}; {function}('dist')"
        env = os.environ | {"MRTREE_PURE": "0"} | variables
        return subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    return build


def compiled_in_wheel(folder):
    [wheel] = folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as files:
        compiled = [name.partition(".")[0] for name in files.namelist() if name.endswith(".so")]
    assert wheel.name.endswith("none-any.whl") == (not compiled)
    return compiled


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_wheel_holds_the_compiled_modules(build, tmp_path):
    assert build().returncode == 0
    assert compiled_in_wheel(tmp_path) == ["mrtree/_small"]
    assert not list(tmp_path.glob("mrtree/*.so"))


def test_without_a_compiler_the_wheel_is_pure_unless_the_kernel_is_required(build, tmp_path):
    done = build(CC="no-such-compiler")
    assert (done.returncode, compiled_in_wheel(tmp_path)) == (0, [])
    assert "will run in pure Python" in done.stderr
    assert build(CC="no-such-compiler", MRTREE_REQUIRE_KERNEL="1").returncode != 0


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_editable_install_compiles_in_the_checkout(build, tmp_path):
    assert build("build_editable").returncode == 0
    assert len(list(tmp_path.glob("mrtree/_small.*.so"))) == 1
