from rayward.core.ray.endpoint import HeadCredentials, HeadEndpoint
from rayward.rayclient import jobs
from rayward.rayclient.dashboard import DashboardClient, create_session
from tests.harness.stub_jobs import StubJobs

TOKEN = "s3cret-token"


async def test_job_message_and_log_are_redacted_when_the_driver_printed_the_token():
    with StubJobs(port=0, token=TOKEN) as ray:
        ray.start_job("train")
        ray.set_status("train", "FAILED", message=f"last logs: {TOKEN}", log=f"RAY_AUTH_TOKEN={TOKEN}")
        endpoint = HeadEndpoint(host=ray.host, port=ray.port, credentials=HeadCredentials(token=TOKEN))
        async with create_session() as session:
            dashboard = DashboardClient(session, endpoint)
            assert (await jobs.fetch_job(dashboard, "train")).details.message == "last logs: ***"
            assert await jobs.fetch_log_tail(dashboard, "train", ray.head_node) == "RAY_AUTH_TOKEN=***"
