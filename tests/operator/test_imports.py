import subprocess
import sys

LARGE_PACKAGES = {"cryptography", "grpc", "kubernetes", "numpy", "prometheus_client"}


def test_operator_imports_no_large_package_at_startup():
    program = "import sys, rayward.operator.process; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert LARGE_PACKAGES.intersection(modules) == set()
