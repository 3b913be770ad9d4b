"""The entry point's handling of an exception that no command expects."""

import pytest
from click.testing import CliRunner

from rayward.cli.commands import crds
from rayward.cli.main import main


@pytest.fixture(autouse=True)
def failing_command(monkeypatch):
    def raise_error(**_):
        raise RuntimeError("cannot open\npostgres://app:hunter2@db/app")

    monkeypatch.setattr(crds.command, "callback", raise_error)


def test_unexpected_error_is_printed_as_one_redacted_line():
    result = CliRunner().invoke(main, ["crds"], env={"RAYWARD_TRACEBACK": None}, catch_exceptions=False)
    assert result.exit_code == 1
    assert result.stderr == (
        "Error: Unexpected RuntimeError: cannot open postgres://app:***@db/app "
        "(set RAYWARD_TRACEBACK=1 to print the traceback)\n"
    )


def test_unexpected_error_propagates_when_traceback_is_requested():
    with pytest.raises(RuntimeError, match="cannot open"):
        CliRunner().invoke(main, ["crds"], env={"RAYWARD_TRACEBACK": "1"}, catch_exceptions=False)
