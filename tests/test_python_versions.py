"""Programs for Ray images stay valid on old Pythons, and Rayward's own code runs on every common build of 3.15."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rayward
from rayward.core.builders import redis_cleanup

PACKAGE = Path(rayward.__file__).parent
IMAGE_PROGRAMS = {
    "redis_cleanup": redis_cleanup._CLEANUP_PROGRAM,
    **{path.stem: path.read_text() for path in PACKAGE.glob("rayclient/programs/[!_]*.py")},
}
# CPython omits these when it is built against old kernel or C library headers, as conda-forge's is.
BUILD_DEPENDENT_NAMES = re.compile(
    r"os\.(pidfd_\w+|P_PIDFD|PIDFD_\w+|CLONE_NEWCGROUP|CLONE_NEWTIME|memfd_create|copy_file_range|statx)"
    r"|signal\.pidfd_send_signal"
)


def find_incompatibilities(source):
    """Return ruff's findings on `source` for Python 3.7: newer syntax, and annotations that fail when evaluated."""
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--quiet", "--target-version=py37"]
    return subprocess.run([*command, "--select=FA102,F821", "-"], input=source, capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", IMAGE_PROGRAMS)
def test_image_program_is_valid_python_3_7(name):
    tree = ast.parse(IMAGE_PROGRAMS[name], feature_version=(3, 7))
    assert find_incompatibilities(IMAGE_PROGRAMS[name]) == ""
    assert not [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom) and "rayward" in ast.unparse(node)
    ]


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    pass\nexcept OSError, ValueError:\n    pass\n",
        "print(f'{'a'}')\n",
        "names: list[str] | None = None\n",
        "print(frozendict())\n",
        "lazy import json\n",
    ],
)
def test_incompatibility_is_detected(source):
    assert find_incompatibilities(source)


def test_source_uses_no_build_dependent_name():
    uses = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and BUILD_DEPENDENT_NAMES.fullmatch(ast.unparse(node))
    ]
    assert uses == []
