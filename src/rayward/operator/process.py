"""The operator process: serves its ports, takes part in leader election and runs the manager until a signal."""

import asyncio
import gc
import resource
import secrets
import signal
import socket
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, suppress
from typing import Any

import structlog

from rayward.api.meta import NamespacedName, ObjectMeta
from rayward.api.validation import ValidationContext
from rayward.controllers.cache import Cache
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.dry_run import DryRunExecutor
from rayward.core.permissions import LEASE_NAME, compute_unused_kinds
from rayward.core.settings import Settings
from rayward.kube.events import EventRecorder
from rayward.kube.leader_election import LeaderElector, LeaseGuard
from rayward.operator.configuration import OperatorConfiguration, build_default_policies
from rayward.operator.discovery import discover_settings, read_operator_namespace
from rayward.operator.kuberay_detection import RAYWARD_HOLDER_MARKER, KubeRayDetector
from rayward.operator.manager import Manager
from rayward.operator.servers import build_health_app, resolve_bind_address, serve_app
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.credentials import ConfigLoader
from rayward.sdk.kube.errors import KubeError
from rayward.sdk.kube.rate_limit import RequestLimiter, TokenBucket
from rayward.sdk.kube.write_guard import WriteGuard
from rayward.telemetry.families import ScrapeInput
from rayward.telemetry.recorder import MetricsRecorder
from rayward.telemetry.server import build_metrics_app

# The webhook loads `cryptography`, which costs memory in an operator that has the webhook disabled.
lazy from rayward.webhook.certificates import CertificateRotator
lazy from rayward.webhook.server import build_webhook_app

log = structlog.get_logger()

_EVENT_FLUSH_TIMEOUT_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 0.5
_GC_THRESHOLD = 20_000
_DISCOVERY_RETRY_SECONDS = 5


async def run_operator(config_loader: ConfigLoader, configuration: OperatorConfiguration, settings: Settings) -> None:
    """Run until SIGINT or SIGTERM. Raise ConfigurationError, or KubeError if `config_loader` finds no credentials."""
    # Modules are never freed, and reference counting frees the thousands of objects that a reconcile allocates.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    _raise_open_file_limit()
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    qps, burst = configuration.qps, configuration.burst
    log.info(
        "starting",
        namespaces=configuration.watch_namespace or "all",
        gates=",".join(settings.gates),
        qps=qps if qps > 0 else "unlimited",
        dry_run=configuration.dry_run,
    )
    recorder = MetricsRecorder()
    rate = TokenBucket(qps, max(burst or 2 * qps, 1)) if qps > 0 else None
    limiter = RequestLimiter(rate=rate, on_wait=recorder.rate_limit_wait_seconds.observe_value)
    uses_lease = configuration.enable_leader_election and not configuration.dry_run
    guard = LeaseGuard() if uses_lease else WriteGuard(enabled=not configuration.dry_run)
    async with KubeClient(config_loader, limiter, write_guard=guard, on_response=recorder.record_request) as client:
        operator = _Operator(client, limiter, recorder, configuration, settings)
        await operator.run(stop)
    log.info("stopped")


def _raise_open_file_limit() -> None:
    """Raise the soft limit to the hard one, as Go programs do: each watch takes a connection."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports an unlimited hard limit, and rejects it as the soft one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class _Operator:
    def __init__(
        self,
        client: KubeClient,
        limiter: RequestLimiter,
        recorder: MetricsRecorder,
        configuration: OperatorConfiguration,
        settings: Settings,
    ) -> None:
        self._client, self._limiter = client, limiter
        self._configuration, self._settings = configuration, settings
        self._lease_namespace = (
            configuration.leader_election_namespace or read_operator_namespace(client.config_loader) or "default"
        )
        self._recorder = recorder
        self._kuberay_detector = KubeRayDetector(client, configuration.namespaces, on_change=self._enqueue_all)
        self._manager: Manager | None = None
        self._discovery_error = ""
        self._startup_blocker = "the API server has not responded yet"
        self._elector: LeaderElector | None = None
        if isinstance(client.write_guard, LeaseGuard):
            identity = f"{socket.gethostname()}{RAYWARD_HOLDER_MARKER}{secrets.token_hex(8)}"
            self._elector = LeaderElector(client, (self._lease_namespace, LEASE_NAME), identity, client.write_guard)

    async def run(self, stop: asyncio.Event) -> None:
        configuration = self._configuration
        async with AsyncExitStack() as stack:
            health_address = self._resolve_address(configuration.probe_addr, 8082)
            metrics_address = self._resolve_address(configuration.metrics_addr, 8080)
            await stack.enter_async_context(
                serve_app("--health-probe-bind-address", health_address, build_health_app(self._iter_readiness_errors))
            )
            await stack.enter_async_context(
                serve_app("--metrics-addr", metrics_address, build_metrics_app(self._build_scrape_input))
            )
            coroutines = [self._run_main_loop(), self._wait_for_shutdown(stop)]
            if configuration.enable_webhooks and not configuration.dry_run:
                coroutines.append(self._serve_webhook())
            try:
                await _run_until_first_completes(*coroutines)
            finally:
                if self._elector:
                    await self._elector.release()

    async def _wait_for_shutdown(self, stop: asyncio.Event) -> None:
        """Wait for `stop`, then for in-flight writes: an aborted one could commit after the next leader's list."""
        await stop.wait()
        if self._manager:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._manager.context.events.flush(), _EVENT_FLUSH_TIMEOUT_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                await self._limiter.close()

    async def _run_main_loop(self) -> None:
        while True:
            try:
                self._settings, self._discovery_error = await discover_settings(self._client, self._settings)
                if self._discovery_error:
                    log.warning("discovery failed, so OpenShift is not assumed yet", error=self._discovery_error)
                break
            except KubeError as error:
                if self._startup_blocker != str(error):
                    log.warning("waiting for the API server", error=str(error))
                self._startup_blocker = str(error)
                await asyncio.sleep(1)
        self._startup_blocker = "still checking for a running KubeRay"
        if self._configuration.dry_run:
            await self._run_manager(leading=True)
        else:
            await _run_until_first_completes(self._kuberay_detector.run(), self._run_leader_election())

    async def _run_leader_election(self) -> None:
        await self._kuberay_detector.synced.wait()
        if (elector := self._elector) is None:
            return await self._run_manager(leading=True)
        while True:
            if not await self._try_to_lead(elector):
                instance = self._kuberay_detector.find_lease_contender(self._lease_namespace)
                cause = (
                    f"KubeRay ({instance.name}) has priority for the Lease"
                    if instance
                    else f"{elector.holder} holds it"
                )
                log.info(
                    "standing by", lease=f"{self._lease_namespace}/{LEASE_NAME}", why=elector.error_message or cause
                )
                await _run_until_first_completes(self._run_manager(leading=False), self._wait_for_leadership(elector))
            await _run_until_first_completes(self._run_manager(leading=True), elector.renew_while(self._should_lead))
            log.warning("no longer the leader", why=elector.error_message or "another operator takes over the Lease")
            await elector.release()

    async def _wait_for_leadership(self, elector: LeaderElector) -> None:
        while True:
            await asyncio.sleep(elector.timing.retry_interval)
            if await self._try_to_lead(elector):
                return

    async def _try_to_lead(self, elector: LeaderElector) -> bool:
        return self._should_lead() and await elector.try_acquire()

    def _should_lead(self) -> bool:
        """Return False if a running KubeRay needs the Lease: without it, no operator would manage its namespaces."""
        return self._kuberay_detector.find_lease_contender(self._lease_namespace) is None

    async def _run_manager(self, *, leading: bool) -> None:
        while True:
            await _run_until_first_completes(self._create_manager(leading=leading).run(), self._wait_for_new_settings())

    async def _wait_for_new_settings(self) -> None:
        """Repeat a failed discovery until it succeeds. Return only if its result changes the settings."""
        previous = self._settings
        while self._discovery_error:
            await asyncio.sleep(_DISCOVERY_RETRY_SECONDS)
            with suppress(KubeError):
                self._settings, self._discovery_error = await discover_settings(self._client, previous)
            if self._settings != previous:
                return
        await asyncio.Future()

    def _create_manager(self, *, leading: bool) -> Manager:
        client, configuration = self._client, self._configuration
        cache = Cache(
            client,
            configuration.namespaces,
            compute_unused_kinds(self._settings),
            build_default_policies(configuration),
        )
        context = ReconcilerContext(
            client=client,
            cache=cache,
            settings=self._settings,
            events=EventRecorder(client),
            recorder=self._recorder,
            is_managed_by_kuberay=self._kuberay_detector.is_watched,
            dry_run_executor=DryRunExecutor(client, cache) if configuration.dry_run else None,
        )
        self._manager = Manager(context, leading=leading, always_tunnel=configuration.use_kubernetes_proxy)
        gc.collect()  # Free the previous manager's cache before the new one fills.
        return self._manager

    def _enqueue_all(self) -> None:
        if self._manager:
            self._manager.enqueue_all()

    async def _serve_webhook(self) -> None:
        namespace = read_operator_namespace(self._client.config_loader) or self._lease_namespace
        certificates = CertificateRotator(self._client, namespace, self._configuration.webhook_name)
        app = build_webhook_app(self._client, self._build_validation_context, self._recorder)
        async with serve_app(
            "--webhook-addr", self._resolve_address(self._configuration.webhook_addr, 9443), app, certificates.tls
        ):
            await certificates.run()

    def _build_validation_context(
        self, metadata: ObjectMeta, cluster: NamespacedName | None
    ) -> ValidationContext | None:
        namespaces = self._configuration.namespaces
        is_watched = metadata.namespace in (namespaces or (metadata.namespace,))
        if self._manager is None or not is_watched or self._kuberay_detector.is_watched(metadata.namespace):
            return None
        context = self._manager.context
        cached_cluster = cluster and context.cache.clusters.get(cluster)
        head = context.cache.find_head_pod(cached_cluster) if cached_cluster else None
        return context.build_validation_context(metadata, head)

    def _resolve_address(self, address: str, port: int) -> str:
        return resolve_bind_address(address, port, in_cluster=self._client.config_loader.in_cluster)

    def _iter_readiness_errors(self) -> Iterator[str]:
        yield from self._manager.iter_readiness_errors() if self._manager else [self._startup_blocker]
        if self._elector and self._elector.error_message:
            yield self._elector.error_message

    def _build_scrape_input(self) -> ScrapeInput:
        return ScrapeInput(
            recorder=self._recorder,
            server=self._client.credentials.server,
            ready=not any(self._iter_readiness_errors()),
            controller_stats=self._manager.collect_controller_stats() if self._manager else [],
            per_object=self._configuration.enable_metrics,
            tasks=len(asyncio.all_tasks()),
        )


async def _run_until_first_completes(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` until one returns or raises, then cancel the others and wait for them."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
