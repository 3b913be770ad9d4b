"""From the arguments of a call to a spec, without an API server."""

import copy
import json

import pytest

from rayward import InvalidSpecError, NotFoundError
from rayward.api.job import RayJob, RayJobSpec
from rayward.api.meta import ObjectMeta
from rayward.api.validation.errors import ValidationContext
from rayward.api.validation.job import validate_job
from rayward.api.yaml_codec import load_all
from rayward.sdk.cluster_spec import apply_options, build_default_spec, normalize_cluster_options, select_template
from rayward.sdk.names import derive_job_name, validate_name
from rayward.sdk.progress import ignore_progress
from rayward.sdk.submission import prepare_request

RESOURCES = {"limits": {"cpu": "8", "amd.com/gpu": "2"}, "requests": {"cpu": "4", "amd.com/gpu": "2"}}
GROUP = {
    "groupName": "gpu",
    "rayStartParams": {"num-cpus": "8", "object-store-memory": "1000000000"},
    "template": {"spec": {"containers": [{"name": "ray", "image": "team:1", "resources": RESOURCES}]}},
}


def build_spec(base=None, **options):
    normalized = normalize_cluster_options(options)
    spec = copy.deepcopy(base) or build_default_spec(normalized, "ray:1")
    apply_options(spec, normalized)
    return spec


def build_head():
    return {"template": {"spec": {"containers": [{"name": "ray", "image": "team:1"}]}}}


def get_container(group):
    return group["template"]["spec"]["containers"][0]


async def prepare_job(entrypoint="python train.py", **options):
    return await prepare_request(entrypoint, options, ignore_progress)


def test_default_cluster_autoscales_from_zero():
    spec = build_spec(gpus=1, cpus=10)
    (group,) = spec["workerGroupSpecs"]
    assert (spec["enableInTreeAutoscaling"], group["replicas"], group["maxReplicas"]) == (True, 0, 4)
    assert get_container(group)["image"] == "ray:1-gpu"
    assert get_container(group)["resources"] == {"limits": {"cpu": "10", "memory": "20Gi", "nvidia.com/gpu": "1"}}


def test_head_runs_tasks_only_when_cluster_has_no_workers():
    assert "rayStartParams" not in build_spec(workers=0)["headGroupSpec"]
    assert build_spec(workers=1)["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0"}


def test_options_override_first_group_of_template():
    groups = [copy.deepcopy(GROUP), copy.deepcopy(GROUP)]
    template = {"rayVersion": "2.46.0", "headGroupSpec": build_head(), "workerGroupSpecs": groups}
    assert build_spec(template) == template
    spec = build_spec(template, cpus=0.5, gpus=1, workers=(1, 3), image="team:2")
    first, second = spec["workerGroupSpecs"]
    expected = {"cpu": "0.5", "amd.com/gpu": "1"}
    assert get_container(first)["resources"] == {"limits": expected, "requests": expected}
    assert (first["minReplicas"], first["maxReplicas"], list(first["rayStartParams"])) == (
        1,
        3,
        ["object-store-memory"],
    )
    assert get_container(second) == {"name": "ray", "image": "team:2", "resources": RESOURCES}
    assert (spec["enableInTreeAutoscaling"], "rayVersion" in spec) == (True, False)


def test_options_add_worker_group_when_template_has_none():
    (group,) = build_spec({"headGroupSpec": build_head()}, workers=2)["workerGroupSpecs"]
    assert (group["replicas"], get_container(group)["image"]) == (2, "team:1")


def test_template_selection_reports_missing_and_ambiguous_templates():
    annotations = {"rayward.io/is-default-template": "true"}
    templates = [{"metadata": {"name": name, "annotations": annotations}} for name in ("large", "small")]
    assert select_template(templates, "small", "ml") is templates[1]
    with pytest.raises(NotFoundError, match="use one of large, small"):
        select_template(templates, "huge", "ml")
    with pytest.raises(InvalidSpecError, match="several default templates"):
        select_template(templates, None, "ml")


@pytest.mark.parametrize(
    "options",
    [
        *({"workers": value} for value in (-1, (3, 1), (1, 2, 3), "4", 1.5, True, 10**9)),
        *({"name": value} for value in ("", "..", "a b", "a/b", "a" * 513, 1, "a\n")),
        *({"memory": value} for value in (8, "8", "8m", "0Gi")),
        *({"cpus": value} for value in (0, float("nan"), "2")),
        {"gpus": 0.5},
        {"image": ""},
        {"retries": -1},
        {"timeout": 0},
        {"entrypoint": " "},
        {"entrypoint": "x" * (128 << 10)},
        {"env": {"PORT": 80}},
        {"pip": "missing-requirements.txt"},
        {"runtime_env": {"config": object()}},
        {"runtime_env": {"env_vars": ["A=1"]}},
        {"runtime_env": {"excludes": "*.log"}},
        {"cluster": object()},
        {"gpus": 1, "cluster": "shared"},
        {"retries": 1, "cluster": "shared"},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_invalid_argument_error_names_it(options):
    field = next(iter(options))
    with pytest.raises(InvalidSpecError, match=field) as error:
        await prepare_job(**options)
    assert error.value.field == field


async def test_unknown_argument_is_rejected():
    with pytest.raises(TypeError, match="'gpu'"):
        await prepare_job(gpu=1)


async def test_arguments_and_variables_are_copied_to_spec_unchanged():
    env = {"A": "1e3", "B": "no", "C": "two\nlines\t'\"\\ \x7f\x85\u2028 🚀"}
    request = await prepare_job(["python", "my train.py", "$HOME; ls"], env=env)
    assert request.spec["entrypoint"] == "python 'my train.py' '$HOME; ls'"
    assert [document.value for document in load_all(request.spec["runtimeEnvYAML"])] == [{"env_vars": env}]
    assert request.name.startswith("train-")


async def test_requirements_file_is_inlined_with_its_includes(tmp_path):
    (tmp_path / "base.txt").write_text("numpy  # arrays\n\n")
    (tmp_path / "all.txt").write_text("# pinned\n-r base.txt\nlib @ git+https://git.example/lib#egg=lib\n")
    (document,) = load_all((await prepare_job(pip=tmp_path / "all.txt")).spec["runtimeEnvYAML"])
    assert document.value == {"pip": ["numpy", "lib @ git+https://git.example/lib#egg=lib"]}


async def test_empty_runtime_env_fields_are_omitted():
    request = await prepare_job(runtime_env=dict.fromkeys(["env_vars", "excludes", "pip", "working_dir"]))
    assert "runtimeEnvYAML" not in request.spec


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
async def test_requirements_file_is_read_as_pip_reads_it(tmp_path, encoding):
    text = '# René: C:\\\r\nnumpy==2.3 \\\r\n  --hash=sha256:00\r\n-r "dev tools.txt"\r\n'
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    (tmp_path / "dev tools.txt").write_text("ruff\\")
    request = await prepare_job(pip=tmp_path / "requirements.txt")
    assert json.loads(request.spec["runtimeEnvYAML"]) == {"pip": ["numpy==2.3   --hash=sha256:00", "ruff"]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("pins/constraints.txt", "my wheels/lib.whl", "dist/lib.whl"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "pins/base.txt").write_text("-c constraints.txt")
    (tmp_path / ".gitignore").write_text("dist/")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        (".", "ROOT/."),
        ("-e .[dev]", "-e ROOT/.[dev]"),
        ("-r pins/base.txt", "-c ROOT/pins/constraints.txt"),
        ("--find-links='my wheels'", "--find-links 'ROOT/my wheels'"),
        ("./my wheels/lib.whl[gpu] ; os_name == 'posix'", "ROOT/my wheels/lib.whl[gpu] ; os_name == 'posix'"),
    ],
)
async def test_local_requirement_is_installed_from_upload(project, requirement, expected):
    request = await prepare_job(pip=[requirement], working_dir=".")
    assert json.loads(request.spec["runtimeEnvYAML"])["pip"] == [
        expected.replace("ROOT", "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"),
        f"# working_dir {request.package.digest}",
    ]


async def test_remote_requirements_are_unchanged(project):
    requirements = [
        "ray[data]>=2.10 ; python_version < '3.14'",
        "lib @ git+ssh://git@git.example/lib",
        "-e git+https://git.example/lib#egg=lib",
        "--extra-index-url https://${TOKEN}@index.example/simple",
        "-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt",
        "--find-links /opt/wheels",
        "-r /opt/image/requirements.txt",
    ]
    request = await prepare_job(pip=requirements, working_dir=".")
    assert json.loads(request.spec["runtimeEnvYAML"])["pip"] == requirements


@pytest.mark.parametrize(("requirement", "working_dir"), [("dist/lib.whl", "."), ("-e ../lib", "."), ("-e .", None)])
async def test_local_requirement_is_rejected_when_not_uploaded(project, requirement, working_dir):
    with pytest.raises(InvalidSpecError, match="is not uploaded") as error:
        await prepare_job(pip=[requirement], working_dir=working_dir)
    assert error.value.field == "pip"


async def test_request_hash_is_same_for_equivalent_arguments():
    requests = [
        await prepare_job(**options) for options in ({"workers": 2, "cpus": 1}, {"workers": [2, 2], "cpus": 1.0})
    ]
    assert requests[0].compute_hash() == requests[1].compute_hash() != (await prepare_job(workers=2)).compute_hash()


def test_derived_job_names_are_valid_distinct_and_stable():
    run_id = "scheduled__2027-01-07T00:00:00+00:00"
    names = [run_id, run_id.lower(), run_id.replace("+", "-"), "1st", "Nightly", "nightly", "é", "a" * 48, "a" * 49]
    derived_names = [validate_name(derive_job_name(name)) for name in names]
    assert (len(set(derived_names)), derived_names[5]) == (len(names), "nightly")
    assert derived_names[0] == "scheduled-2027-01-07t00-00-1bfbfbc919952d8611bd"


async def test_operator_accepts_the_longest_name_and_entrypoint_that_the_client_accepts():
    request = await prepare_job(name="a" * 47, entrypoint="x" * ((128 << 10) - 1))
    spec = RayJobSpec(entrypoint=request.spec["entrypoint"], cluster_selector={"ray.io/cluster": "shared"})
    job = RayJob(metadata=ObjectMeta(name=request.name), spec=spec)
    assert (request.name, list(validate_job(job, ValidationContext()))) == ("a" * 47, [])
