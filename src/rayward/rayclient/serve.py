"""Ray Serve's API on a head's dashboard."""

import re

from msgspec import Struct, field

from rayward.api.meta import Manifest
from rayward.core.ray.endpoint import HeadEndpoint
from rayward.core.ray.serve import DrainJob, ServeApplication, ServeDeployment, ServeState, StartDrainJob
from rayward.rayclient.dashboard import DashboardClient, create_session
from rayward.rayclient.errors import NotFoundError, format_excerpt
from rayward.rayclient.jobs import build_job_path
from rayward.rayclient.programs import read_program

PROXY_TIMEOUT_SECONDS = 2.0
DEPLOY_TIMEOUT_SECONDS = 30.0
"""The first config also starts Serve's controller and the head's proxy."""

APPLICATIONS_PATH = "/api/serve/applications/"
_JOBS_PATH = "/api/jobs/"
_ANSI_AND_TRACEBACK_HEADERS = re.compile(r"\x1b\[[0-9;]*m|Traceback \(most recent call last\):")
_STARTED_STATES = ("RUNNING", "UPDATING", "PENDING_MIGRATION")


class _WireReplica(Struct):
    state: str = ""
    node_ip: str | None = None


class _WireGang(Struct):
    gang_size: int = 1


class _WireOptions(Struct):
    num_replicas: int | str | None = None
    autoscaling_config: Manifest | None = None
    gang_scheduling_config: _WireGang | None = None


class _WireDeployment(Struct):
    status: str = ""
    message: str = ""
    deployment_config: _WireOptions = field(default_factory=_WireOptions)
    replicas: list[_WireReplica] = []
    required_resources: Manifest = {}


class _WireApplication(Struct):
    status: str = ""
    message: str = ""
    last_deployed_time_s: float = 0.0
    deployed_app_config: Manifest | None = None
    deployments: dict[str, _WireDeployment] = {}


class _WireInstance(Struct):
    applications: dict[str, _WireApplication]
    """Required, so that an unrelated reply is not read as a cluster without applications."""
    target_capacity: float | None = None


class _WireJob(Struct):
    status: str
    message: str | None = None


async def fetch_serve_state(dashboard: DashboardClient, drain_job: str = "") -> ServeState:
    instance = await dashboard.request_as(_WireInstance, "GET", f"{APPLICATIONS_PATH}?api_type=declarative")
    return ServeState(
        applications={name: _convert_application(application) for name, application in instance.applications.items()},
        target_capacity=100 if instance.target_capacity is None else instance.target_capacity,
        drain_job=await _fetch_drain_job(dashboard, drain_job) if drain_job else None,
    )


async def deploy_applications(dashboard: DashboardClient, config: Manifest) -> None:
    await dashboard.request("PUT", APPLICATIONS_PATH, config, timeout=DEPLOY_TIMEOUT_SECONDS)


async def check_proxy(endpoint: HeadEndpoint) -> None:
    """Raise RayError unless the proxy at `endpoint` is healthy. Each check uses a new connection and no token."""
    async with create_session(endpoint.host if endpoint.tunnelled else "") as session:
        proxy = DashboardClient(session, HeadEndpoint(host=endpoint.host, port=endpoint.port))
        await proxy.request("GET", "/-/healthz", timeout=PROXY_TIMEOUT_SECONDS)


async def start_drain_job(dashboard: DashboardClient, job: StartDrainJob) -> None:
    arguments = f"{job.not_before:.3f}" if job.move_timeout is None else f"move {job.move_timeout}"
    submission = {
        "submission_id": job.id,
        "entrypoint": f'python -c "$RAYWARD_DRAIN_PROGRAM" {arguments}',
        "runtime_env": {"env_vars": {"RAYWARD_DRAIN_PROGRAM": read_program("drain_serve")}},
    }
    await dashboard.request("POST", _JOBS_PATH, submission)


async def _fetch_drain_job(dashboard: DashboardClient, job_id: str) -> DrainJob:
    try:
        job = await dashboard.request_as(_WireJob, "GET", build_job_path(job_id))
    except NotFoundError:
        return DrainJob(id=job_id, state="absent")
    if job.status in ("FAILED", "STOPPED"):
        return DrainJob(id=job_id, state="failed", message=_clean_message(job.message or ""))
    return DrainJob(id=job_id, state="done" if job.status == "SUCCEEDED" else "running")


def _convert_application(application: _WireApplication) -> ServeApplication:
    return ServeApplication(
        status=application.status,
        message=_clean_message(application.message),
        deployed_at=application.last_deployed_time_s,
        config=application.deployed_app_config or {},
        deployments={name: _convert_deployment(deployment) for name, deployment in application.deployments.items()},
    )


def _convert_deployment(deployment: _WireDeployment) -> ServeDeployment:
    options = deployment.deployment_config
    autoscaling, gang = options.autoscaling_config, options.gang_scheduling_config
    min_replicas = autoscaling.get("min_replicas") if autoscaling else options.num_replicas
    running = [replica for replica in deployment.replicas if replica.state in _STARTED_STATES]
    resources = {name for name, amount in deployment.required_resources.items() if amount}
    return ServeDeployment(
        status=deployment.status,
        message=_clean_message(deployment.message),
        running=len(running),
        stopping=sum(replica.state == "STOPPING" for replica in deployment.replicas),
        node_ips=frozenset(replica.node_ip for replica in running if replica.node_ip),
        uses_accelerators=bool(resources - {"CPU", "memory"}),
        min_replicas=min_replicas if isinstance(min_replicas, int) else 0,
        autoscaling=autoscaling,
        gang_size=max(gang.gang_size, 1) if gang else 1,
    )


def _clean_message(message: str) -> str:
    return format_excerpt(_ANSI_AND_TRACEBACK_HEADERS.sub("", message), token="")
