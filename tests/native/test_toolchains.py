"""The build's probes, with toolchains that lack things. Runs under make isa-proof."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from foreign import BUILDS

pytestmark = pytest.mark.skipif(not BUILDS, reason="make isa-proof has the tools that these need")


def kernels_built(folder, *settings):
    command = ["cmake", "-S", Path(__file__).parent, "-B", folder / "build", *settings]
    subprocess.run(command, check=True, capture_output=True)
    listed = (folder / "build/generated/isa/listed.h").read_text()
    return {name: kernel != "nullptr" for name, kernel in re.findall(r'{"(\w+)", (\S+),', listed)}


def test_what_an_old_assembler_lacks_is_left_out(tmp_path):
    assembler = tmp_path / "as"
    assembler.write_text(
        '#!/bin/sh\nfor last; do :; done\n! grep -qsE "\\{vex\\}|tilerelease" "$last" && '
        f'exec {shutil.which("as")} "$@"\n'
    )
    assembler.chmod(0o755)
    built = kernels_built(tmp_path, f"-DCMAKE_CXX_FLAGS=-B{tmp_path}")
    assert [name for name in built if not built[name]] == ["avx_vnni", "amx"]
    assert built["avx512_vnni"]


@pytest.mark.skipif(not shutil.which("clang-cl-19"), reason="needs clang-cl")
def test_clang_cl_takes_the_flags_of_every_set(tmp_path):
    """Without Microsoft's headers, the probes are all that it can compile."""
    settings = {
        "SYSTEM_NAME": "Windows",
        "SYSTEM_PROCESSOR": "AMD64",
        "AR": shutil.which("llvm-lib-19"),
    }
    settings |= {"CXX_COMPILER": "clang-cl-19", "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY"}
    settings |= {"CXX_FLAGS": "/WX", "LINKER": "lld-link-19"}
    built = kernels_built(tmp_path, *(f"-DCMAKE_{name}={x}" for name, x in settings.items()))
    assert len(built) > 1
    assert all(built.values())


@pytest.mark.skipif(not shutil.which("clang++-19"), reason="needs clang")
def test_clang_compiles_the_arm_kernels_as_on_a_mac(tmp_path):
    settings = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "BUILD_TYPE": "Release"}
    settings |= {"CXX_COMPILER": "clang++-19", "CXX_COMPILER_TARGET": "aarch64-linux-gnu"}
    built = kernels_built(tmp_path, *(f"-DCMAKE_{name}={x}" for name, x in settings.items()))
    assert built == {"scalar": True, "neon_dotprod": True, "neon_i8mm": True}
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
