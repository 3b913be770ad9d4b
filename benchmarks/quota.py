"""The quota decision's CPU time, and the mean wait of a contended mix in virtual time: `python -m benchmarks.quota`."""

import random
import time
from collections import deque
from statistics import mean, median

from rayward.api.meta import Manifest
from rayward.core.quota.amounts import add_amounts
from rayward.core.quota.tracker import QuotaTracker
from rayward.core.quota.types import ClusterUsage, Purpose, Quota, QuotaClaim, QuotaRequest, ReplicaOffer
from rayward.core.ray.state import ResourceDemand
from rayward.simulator.reconciler import ActionRejectedError
from tests.core.cluster.simulator import build_task_demand
from tests.core.quota.simulator import FleetSimulator, MemberSimulator
from tests.harness.quotas import build_gpu_group

_WORKER = {"gpu": 1.0, "cpu": 8.0, "memory": 2.0**35, "pricePerHour": 2.5, "pods": 1.0}
_TEAMS, _GPU_LIMIT = "abc", 9
_POD_START_SECONDS, _POD_TERMINATION_SECONDS, _BASELINE_POLL_SECONDS = 10, 2, 5
_DURATION_SECONDS = 7200
_MEAN_GAPS_SECONDS = (300, 150)

type Submissions = deque[tuple[int, int]]
"""The arrival time and the duration of each task, in seconds."""


def measure_decision_milliseconds(cluster_count: int = 1000, team_count: int = 20) -> float:
    """Time the decision for a full quota in which half of the clusters wait, and a tenth have idle workers."""
    rng, tracker, now = random.Random(0), QuotaTracker(), 1e9
    limits = {name: amount * cluster_count * 4 for name, amount in _WORKER.items() if name != "pods"}
    shares = {f"team-{index}": {"gpu": limits["gpu"] / team_count} for index in range(team_count)}
    tracker.set_quotas([Quota(name="quota", limits=limits, shares=shares, can_preempt=True)], ())
    for index in range(cluster_count):
        key, offers = (f"namespace-{index}", "cluster"), (ReplicaOffer(group="gpu", amounts=_WORKER, count=2),)
        tracker.update_member(key, {"quota": rng.choice(list(shares))}, ClusterUsage(used=add_amounts({}, _WORKER, 4)))
        request = QuotaRequest(
            purpose=Purpose.DEMAND, amounts=_WORKER, count=rng.randint(1, 8), since=now - rng.uniform(0, 100)
        )
        claim = QuotaClaim(
            requests=(request,) if index % 2 else (),
            idle=offers if index % 10 == 0 else (),
            preemptible=offers,
            priority=rng.randint(0, 2),
        )
        tracker.submit_claim(key, claim)
    durations = []
    for _ in range(21):
        started = time.process_time()
        tracker.decide_grants(now)
        durations.append(time.process_time() - started)
    assert tracker.decision and tracker.decision.idle_removals and len(tracker.decision.waits) == cluster_count // 2
    return median(durations) * 1000


class _Team:
    """One autoscaling cluster, with a model of Ray's scheduler and of the kubelet."""

    def __init__(self, cluster: MemberSimulator, submissions: Submissions) -> None:
        self.cluster, self.waits = cluster, []
        self._submissions, self._queue = submissions, deque()
        self._task_ends: dict[str, int] = {}
        self._pod_states: dict[tuple[str, bool], int] = {}
        cluster.delay_termination = True

    @property
    def has_unstarted_tasks(self) -> bool:
        return bool(self._submissions or self._queue)

    def advance_to(self, second: int) -> bool:
        """Return whether the state of a pod or of Ray has changed."""
        cluster = self.cluster
        before = dict(cluster.pods), dict(cluster.ray_nodes), cluster.demand
        for name, pod in list(cluster.pods.items()):
            age = second - self._pod_states.setdefault((name, pod.terminating), second)
            if pod.terminating and age >= _POD_TERMINATION_SECONDS:
                del cluster.pods[name]
                cluster.ray_nodes.pop(name, None)
            elif not pod.terminating and pod.phase == "Pending" and age >= _POD_START_SECONDS:
                cluster.start(name)
        self._pod_states = {key: since for key, since in self._pod_states.items() if key[0] in cluster.pods}
        while self._submissions and self._submissions[0][0] <= second:
            self._queue.append(self._submissions.popleft())
        for name in cluster.list_workers():
            if self._task_ends.get(name) == second:
                cluster.set_idle(name)
            if self._queue and name in cluster.ray_nodes and cluster.ray_nodes[name].state == "IDLE":
                arrived_at, duration = self._queue.popleft()
                self.waits.append(second - arrived_at)
                self._task_ends[name] = second + duration
                cluster.set_busy(name)
        cluster.demand = ResourceDemand(shapes=build_task_demand(len(self._queue), GPU=1) if self._queue else {})
        return before != (cluster.pods, cluster.ray_nodes, cluster.demand)


def _generate_submissions(team: str, mean_gap_seconds: int) -> Submissions:
    rng, second, submissions = random.Random(team), 0, deque()
    while (second := second + round(rng.expovariate(1 / mean_gap_seconds))) < _DURATION_SECONDS:
        submissions += [(second, rng.randint(20, 60)) for _ in range(rng.randint(3, _GPU_LIMIT))]
    return submissions


def measure_mean_wait(mean_gap_seconds: int, *, is_baseline: bool) -> float:
    """Return a task's mean wait. The baseline has a ResourceQuota and no RayQuota, and decides every 5 s."""
    fleet = FleetSimulator()
    if not is_baseline:
        shares = [{"name": name, "guaranteed": {"gpu": _GPU_LIMIT // len(_TEAMS)}} for name in _TEAMS]
        fleet.set_quota(limits={"gpu": _GPU_LIMIT}, teams=shares)
    clusters = [fleet.add_cluster(name, build_gpu_group(maxReplicas=_GPU_LIMIT)) for name in _TEAMS]
    fleet.run_until_stable()

    def enforce_resource_quota(manifest: Manifest) -> Manifest:
        if sum(len(cluster.list_workers(terminating=True)) for cluster in clusters) >= _GPU_LIMIT:
            raise ActionRejectedError("exceeded quota")
        return manifest

    for cluster in clusters if is_baseline else ():
        cluster.admit_pod = enforce_resource_quota
    teams = [_Team(cluster, _generate_submissions(cluster.key[0], mean_gap_seconds)) for cluster in clusters]
    second, enqueued_keys = 0, fleet.enqueued_keys
    while any(team.has_unstarted_tasks for team in teams):
        second += 1
        fleet.advance_clock(1)
        for team in teams:
            cluster, requeue_at = team.cluster, team.cluster.plan.requeue_at
            if team.advance_to(second) or cluster.failures or (requeue_at and requeue_at <= fleet.now):
                enqueued_keys.add(cluster.key)
        if is_baseline:
            for index, cluster in enumerate(clusters):
                if second % _BASELINE_POLL_SECONDS == index and cluster.key in enqueued_keys:
                    enqueued_keys.remove(cluster.key)
                    cluster.run_until_stable()
        while enqueued_keys and not is_baseline:
            enqueued_keys.remove(key := min(enqueued_keys))
            fleet.clusters[key].run_until_stable()
    assert not any(cluster.interrupted_workers for cluster in clusters)
    return mean(wait for team in teams for wait in team.waits)


def main() -> None:
    print(f"One quota over 1,000 clusters, decision: {measure_decision_milliseconds():.1f} ms", flush=True)
    for gap in _MEAN_GAPS_SECONDS:
        baseline, rayward = (measure_mean_wait(gap, is_baseline=is_baseline) for is_baseline in (True, False))
        print(
            f"A job per team every {gap} s, mean wait: baseline {baseline:.1f} s, RayQuota {rayward:.1f} s", flush=True
        )


if __name__ == "__main__":
    main()
