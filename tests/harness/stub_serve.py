"""A stub of Ray Serve on one head. `FakeServeController` holds its state, and `StubServe` serves that on loopback."""

import asyncio
import copy
import itertools
import json
from collections import Counter
from typing import override

from aiohttp import web

from tests.harness.server_thread import BackgroundServer

AUTOSCALING_DEFAULTS = {"min_replicas": 1, "initial_replicas": None, "max_replicas": 1}
DEPLOYMENTS_BY_IMPORT_PATH = {
    "fixed:app": {"Model": {"num_replicas": 1}},
    "elastic:app": {"Model": {"autoscaling_config": {"min_replicas": 1, "max_replicas": 8, "downscale_delay_s": 7}}},
    "broken:app": {},
}
"""The deployments that each import path defines."""
_CLOCK = itertools.count(1)


class FakeServeController:
    """Behaves like Ray 2.55, the strictest version: overrides persist, and adding or removing one restarts replicas."""

    def __init__(self):
        self.applications = {}
        self.target_capacity = None
        self.configs = []
        self.restarts = 0
        self.replica_capacity = 1000
        """The maximum number of running replicas of each deployment."""
        self.list_slots = None
        """If set, returns a node's address for each replica that it fits. Replicas then only run in free slots."""
        self.replica_error = ""
        """If set, replicas fail to start with this message."""
        self.rejection = ""
        self.jobs = {}
        self.in_flight = 0

    def put(self, config):
        if self.rejection:
            raise ValueError(self.rejection)
        self.configs.append(copy.deepcopy(config))
        self.target_capacity, time = config.get("target_capacity"), next(_CLOCK)
        self.applications = {
            application["name"]: self._apply_application(application, time) for application in config["applications"]
        }

    def set_load(self, replicas, application="app"):
        """Set the replica count that Serve's autoscaler targets, as traffic would."""
        self.applications[application]["deployments"]["Model"]["target"] = replicas
        return self.run_control_loop()

    def run_control_loop(self):
        for application in self.applications.values():
            deployments = application["deployments"].values()
            for deployment in deployments:
                deployment["target"] = self._clamp_replicas(deployment["options"], deployment["target"])
                deployment["running"] = min(deployment["target"], self.replica_capacity)
                if self.list_slots:
                    self._assign_slots(deployment)
            if not deployments or (self.replica_error and any(deployment["target"] for deployment in deployments)):
                application["status"] = "DEPLOY_FAILED"
            elif all(deployment["running"] == deployment["target"] for deployment in deployments):
                application["status"] = "RUNNING"
        return self

    def _assign_slots(self, deployment):
        """Stop the newest replicas, each of which keeps its slot for one more loop, and start the missing ones."""
        slots = [] if self.replica_error else self.list_slots()
        nodes = [node for node in deployment.get("nodes", ()) if node in slots]
        free = list((Counter(slots) - Counter(nodes)).elements())
        count = deployment["running"]
        deployment["nodes"], deployment["stopping"] = (nodes + free)[:count], nodes[count:]
        deployment["running"] = len(deployment["nodes"])

    def list_used_nodes(self, key="nodes"):
        deployments = (
            entry for application in self.applications.values() for entry in application["deployments"].values()
        )
        return [node for deployment in deployments for node in deployment.get(key, ())]

    def finish_jobs(self, now):
        for job in self.jobs.values():
            if job["status"] == "RUNNING" and not self.in_flight and now >= job["not_before"]:
                job["status"] = "SUCCEEDED"

    def submit_job(self, body):
        assert body["submission_id"] not in self.jobs
        self.jobs[body["submission_id"]] = {"status": "RUNNING", "not_before": float(body["entrypoint"].split()[-1])}

    @property
    def has_routes(self):
        return any(application["deployments"] for application in self.applications.values())

    def get_deployment(self, application="app"):
        return self.applications[application]["deployments"]["Model"]

    def get_details(self):
        applications = {
            name: {
                "status": application["status"],
                "message": (self.replica_error or "ModuleNotFoundError: No module named 'broken'")
                * (application["status"] == "DEPLOY_FAILED"),
                "last_deployed_time_s": application["time"],
                "deployed_app_config": application["config"],
                "deployments": {
                    key: _build_deployment_details(value) for key, value in application["deployments"].items()
                },
            }
            for name, application in self.applications.items()
        }
        return {"applications": applications, "target_capacity": self.target_capacity}

    def _apply_application(self, config, time):
        entries = {deployment["name"]: deployment for deployment in config.get("deployments", ())}
        override_count = sum(bool(deployment.get("autoscaling_config")) for deployment in entries.values())
        version = json.dumps([config["import_path"], config.get("runtime_env"), config.get("args"), override_count])
        previous = self.applications.get(config["name"], {"version": None, "deployments": {}})
        rebuilt = previous["version"] != version
        self.restarts += rebuilt and any(deployment["running"] for deployment in previous["deployments"].values())
        deployments = {}
        for name, code_options in DEPLOYMENTS_BY_IMPORT_PATH[config["import_path"]].items():
            old = previous["deployments"].get(name, {"options": None, "target": 0, "running": 0})
            options = copy.deepcopy((code_options if rebuilt else old["options"]) | entries.get(name, {}))
            options.pop("name", None)
            if autoscaling := options.get("autoscaling_config"):
                options["autoscaling_config"] = autoscaling = AUTOSCALING_DEFAULTS | autoscaling
            initial = autoscaling and options != old["options"] and autoscaling["initial_replicas"]
            deployments[name] = old | {"options": options, "target": initial or old["target"]}
        return {"config": config, "version": version, "time": time, "status": "DEPLOYING", "deployments": deployments}

    def _clamp_replicas(self, options, target):
        if autoscaling := options.get("autoscaling_config"):
            return max(
                self._scale_to_capacity(autoscaling["min_replicas"]),
                min(target, self._scale_to_capacity(autoscaling["max_replicas"])),
            )
        return self._scale_to_capacity(options["num_replicas"])

    def _scale_to_capacity(self, count):
        capacity_percent = 100 if self.target_capacity is None else self.target_capacity
        return max(1, int(count * capacity_percent / 100 + 0.5)) if count and capacity_percent else 0


def _build_deployment_details(deployment):
    under_replicated = deployment["running"] < deployment["target"]
    return {
        "status": "UPDATING" if under_replicated else "HEALTHY",
        "message": "Resources required for each replica: {'GPU': 1}" * under_replicated,
        "deployment_config": deployment["options"],
        "replicas": [
            {"state": "RUNNING", "node_ip": node} for node in deployment.get("nodes", [None] * deployment["running"])
        ]
        + [{"state": "STOPPING", "node_ip": node} for node in deployment.get("stopping", ())],
    }


class StubServe(FakeServeController, BackgroundServer):
    """`with StubServe("127.1.2.3", clock) as serve:` serves the dashboard and the proxy from the background thread."""

    def __init__(self, host, clock, token=""):
        super().__init__()
        self.host, self.token, self._clock = host, token, clock
        self.hanging = False
        self.proxy_healthy = True
        self.proxy_requests = []
        self._runners = []

    @override
    async def stop_server(self):
        self.hanging = False
        for runner in self._runners:
            await runner.cleanup()

    @override
    async def start_server(self):
        dashboard, proxy = web.Application(middlewares=[self._filter_request]), web.Application()
        dashboard.router.add_get("/api/serve/applications/", self._handle_get_applications)
        dashboard.router.add_put("/api/serve/applications/", self._handle_deploy)
        dashboard.router.add_post("/api/jobs/", self._handle_submit)
        dashboard.router.add_get("/api/jobs/{id}", self._handle_get_job)
        proxy.router.add_route("*", "/{path:.*}", self._handle_proxy_request)
        for app, port in ((dashboard, 8265), (proxy, 8000)):
            self._runners.append(runner := web.AppRunner(app, shutdown_timeout=0.1, access_log=None))
            await runner.setup()
            await web.TCPSite(runner, self.host, port).start()

    @web.middleware
    async def _filter_request(self, request, handler):
        while self.hanging and request.method != "HEAD":  # noqa: ASYNC110 - set from another thread
            await asyncio.sleep(0.05)
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            raise web.HTTPUnauthorized
        return await handler(request)

    async def _handle_get_applications(self, request):
        return web.json_response(self.run_control_loop().get_details())

    async def _handle_deploy(self, request):
        try:
            self.put(await request.json())
        except ValueError as error:
            return web.Response(status=400, text=str(error))
        return web.Response()

    async def _handle_submit(self, request):
        self.submit_job(await request.json())
        return web.json_response({})

    async def _handle_get_job(self, request):
        self.finish_jobs(self._clock())
        if request.match_info["id"] not in self.jobs:
            raise web.HTTPNotFound
        return web.json_response(self.jobs[request.match_info["id"]])

    async def _handle_proxy_request(self, request):
        self.proxy_requests.append((request.path, request.headers.get("Authorization")))
        return web.Response(status=200 if self.proxy_healthy and self.has_routes else 503)
