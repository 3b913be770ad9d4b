"""The job commands' flags, progress lines and exit codes. These tests need no cluster."""

import pytest
from click.testing import CliRunner

from rayward.cli import job_flags
from rayward.cli.job_runner import get_exit_code
from rayward.cli.main import main
from rayward.cli.progress import ProgressPrinter
from rayward.sdk.progress import Progress
from rayward.sdk.status import parse_job_status


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "project").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    return directory


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("run", "Missing argument"),
        ("run --workers 8:0 true", "'8:0' is neither a number nor MIN:MAX"),
        ("run --workers=-1 true", "'-1' is neither"),
        ("run --memory 4GB true", "'--memory': memory is '4GB'"),
        ("run --gpus=-1 true", "'--gpus': gpus is -1"),
        ("run --cpus nan true", "'--cpus': cpus is nan"),
        ("run --name my/job true", "'--name': name is 'my/job'"),
        ("run --timeout soon true", "'soon' is not a duration"),
        ("run --pip absent.txt true", "cannot read the requirements file absent.txt"),
        ("run --pip pyproject.toml true", "pyproject.toml is not a requirements file"),
        ("run --runtime-env pyproject.toml true", "pyproject.toml:1:"),
        ("run --env NO_SUCH_VARIABLE true", "write NAME=VALUE"),
        ("run --label team true", "'team' is not KEY=VALUE"),
        ("run --cluster shared --gpus 1 true", "gpus applies to a new cluster"),
        ("run --working-dir absent true", "'--working-dir': working_dir is 'absent'"),
        ("run --working-dir . --no-working-dir true", "not both"),
        ("run -o yaml true", "--output requires --dry-run"),
        ("wait raycluster/demo", "is not a RayJob"),
        ("cancel ../pods", "is not a Ray kind"),
        ("dashboard cronjob/nightly", "has no head"),
    ],
)
def test_invalid_argument_is_a_usage_error(project_directory, arguments, expected_text):
    (project_directory / "pyproject.toml").write_text("[project]\n")
    result = CliRunner().invoke(main, arguments.split())
    assert expected_text in result.stderr
    assert result.exit_code == 2


def test_run_refuses_to_upload_the_home_directory_by_default(project_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(project_directory))
    result = CliRunner().invoke(main, ["run", "true"])
    assert (result.exit_code, "home directory" in result.stderr) == (2, True)


def test_pip_flag_accepts_a_file_or_a_requirement(project_directory):
    (project_directory / "requirements.txt").write_bytes(b"\xef\xbb\xbfnumpy  # arrays\r\n\r\ntorch==2.9\r\n")
    assert job_flags.read_requirements("requirements.txt") == ["numpy", "torch==2.9"]
    assert job_flags.read_requirements("pandas>=3,<4") == ["pandas>=3,<4"]
    (project_directory / "lib.whl").write_bytes(b"PK\xff")
    assert job_flags.read_requirements("lib.whl") == ["lib.whl"]


@pytest.mark.parametrize(
    ("state", "ray_status", "exit_code", "expected"),
    [
        ("Complete", "SUCCEEDED", None, 0),
        ("Failed", "FAILED", 42, 42),
        ("Failed", "FAILED", 137, 137),
        ("Failed", "FAILED", 256, 1),
        ("Failed", "SUCCEEDED", 0, 1),
        ("Failed", "", None, 1),
        ("Complete", "STOPPED", None, 1),
    ],
)
def test_exit_code_is_zero_only_when_job_succeeded(state, ray_status, exit_code, expected):
    status = {"jobDeploymentStatus": state, "jobStatus": ray_status, "exitCode": exit_code}
    assert get_exit_code(parse_job_status({"metadata": {"name": "train"}, "status": status})) == expected


def test_progress_prints_few_plain_lines_when_piped(capsys):
    print_progress = ProgressPrinter()
    for mebibytes in range(1, 201):
        print_progress(Progress("uploading", "Uploading the code", mebibytes << 20, 200 << 20))
    for _ in range(3):
        print_progress(Progress("waiting", "Pod \x1b[2Jhead\nis pending"))
    output = capsys.readouterr()
    messages = [line.partition(" ")[2] for line in output.err.splitlines()]
    assert (output.out, len(messages)) == ("", 6)
    assert messages[-2:] == ["Uploading the code: 200.0 of 200.0 MiB", "Pod \ufffd[2Jhead is pending"]
