"""Seeded random walks. No limit is exceeded, no busy worker is lost, and the clusters reach a stable state."""

import random

import pytest
from msgspec.structs import replace

from rayward.api.quota import QuotaReservation
from rayward.core.quota.amounts import add_amounts
from rayward.core.quota.creations import UNCERTAIN_CREATION_SECONDS
from rayward.core.quota.status import build_reservations
from rayward.core.quota.tracker import QuotaTracker
from rayward.core.quota.types import ClusterUsage, Purpose, Quota, QuotaClaim, QuotaRequest
from rayward.core.ray.state import ResourceDemand
from tests.core.cluster.simulator import build_task_demand
from tests.core.quota.simulator import FleetSimulator
from tests.harness.quotas import build_gpu_group

QUOTAS = [Quota(name="all", limits={"gpu": 9, "cpu": 7.5}), Quota(name="part", limits={"gpu": 4})]
TEAMS = {("ns", "a"): {"all": ""}, ("ns", "b"): {"all": "", "part": ""}, ("ns", "c"): {"all": "", "part": ""}}
POD_AMOUNTS = {key: {"gpu": index + 1, "cpu": 1.1, "pods": 1} for index, key in enumerate(TEAMS)}


class TrackerModel:
    """An API server and an operator between which writes, replies and watch events are delayed or lost at random."""

    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 0.0
        self.pods = {key: set() for key in TEAMS}
        self.in_flight = []
        """The cluster and the pod name of each request, and the time at which the API server abandons it."""
        self.generations = dict.fromkeys(TEAMS, 0)
        self.reservations: list[QuotaReservation] = []
        self.creation_count = 0
        self.restart_operator()

    def restart_operator(self):
        self.tracker, self.pending_replies = QuotaTracker(), set()
        self.cached = {key: set(names) for key, names in self.pods.items()}
        self.tracker.set_quotas(QUOTAS, ())
        self.tracker.inherit_reservations(self.reservations, self.now)
        for key in TEAMS:
            self._update_usage(key)

    def submit_claim(self):
        key = self.random.choice(list(TEAMS))
        self.tracker.start_claim(key)
        request = QuotaRequest(
            purpose=self.random.choice(list(Purpose)), amounts=POD_AMOUNTS[key], count=self.random.randint(1, 4)
        )
        claim = QuotaClaim(requests=(request,), pod_amounts={"g": POD_AMOUNTS[key]})
        self.tracker.submit_claim(key, claim if self.random.random() < 0.8 else replace(claim, requests=()))

    def decide_grants(self):
        self.tracker.decide_grants(self.now)

    def send_creation(self):
        """Send one whether or not it is granted, with the lowest free name, as the operator derives it."""
        key = self.random.choice(list(TEAMS))
        used_names = self.cached[key] | {name for other, name in self.pending_replies if other == key}
        name = next(name for index in range(99) if (name := f"pod-{self.generations[key]}x{index}") not in used_names)
        if self.tracker.reserve_pod(key, name, "g"):
            self.store_reservations()
            self.in_flight.append((key, name, self.now + UNCERTAIN_CREATION_SECONDS / 2))
            self.pending_replies.add((key, name))

    def store_reservations(self):
        tracker = self.tracker
        self.reservations = [
            entry
            for quota in QUOTAS
            for entry in build_reservations(
                quota,
                (member for member in tracker.members.values() if quota.name in member.teams),
                tracker.creations,
                tracker.find_reservation_expiry,
            )
        ]

    def apply_creation(self):
        if self.in_flight:
            key, name, deadline = self.in_flight.pop(self.random.randrange(len(self.in_flight)))
            if deadline > self.now:
                self.creation_count += name not in self.pods[key]
                self.pods[key].add(name)

    def receive_reply(self):
        if self.pending_replies:
            key, name = pair = self.random.choice(sorted(self.pending_replies))
            self.pending_replies.remove(pair)
            if name in self.pods[key] and self.random.random() < 0.7:
                self._observe_pod(key, name)
            else:
                self.tracker.retain_pod(key, name, self.now)
            self.tracker.release_pod(key, name)

    def send_watch_events(self):
        for key in TEAMS:
            for name in sorted(self.pods[key] - self.cached[key]):
                self._observe_pod(key, name)

    def delete_pod(self):
        """Delete a pod, which may change the names of its cluster's next pods."""
        key = self.random.choice(list(TEAMS))
        if self.cached[key]:
            self.generations[key] += self.random.random() < 0.5
            name = self.random.choice(sorted(self.cached[key]))
            self.pods[key].remove(name)
            self.cached[key].remove(name)
            self._update_usage(key)

    def advance_clock(self):
        self.send_watch_events()
        self.now += self.random.choice([1, 10, 40])

    def _observe_pod(self, key, name):
        if name not in self.cached[key]:
            self.cached[key].add(name)
            self.tracker.observe_pod(key, name)
            self._update_usage(key)

    def _update_usage(self, key):
        used = add_amounts({}, POD_AMOUNTS[key], len(self.cached[key]))
        self.tracker.update_member(key, TEAMS[key], ClusterUsage(used=used), pod_names=self.cached[key])


def test_reservation_expires_when_the_operator_keeps_restarting():
    model = TrackerModel(0)
    while not model.in_flight:
        model.submit_claim()
        model.decide_grants()
        model.send_creation()
    is_reserved = []
    for _ in range(5):
        model.restart_operator()
        model.decide_grants()
        model.store_reservations()
        is_reserved.append(bool(model.reservations))
        model.now += UNCERTAIN_CREATION_SECONDS / 3
    assert is_reserved == [True, True, True, False, False]


@pytest.mark.parametrize("seed", range(40))
def test_tracker_never_exceeds_limit_when_writes_are_late_or_lost(seed):
    model = TrackerModel(seed)
    weights = {
        model.submit_claim: 6,
        model.decide_grants: 6,
        model.send_creation: 10,
        model.store_reservations: 2,
        model.apply_creation: 3,
        model.receive_reply: 4,
        model.send_watch_events: 1,
        model.delete_pod: 5,
        model.advance_clock: 1,
        model.restart_operator: 0.7,
    }
    for step in model.random.choices(list(weights), list(weights.values()), k=500):
        step()
        for quota in QUOTAS:
            for name, limit in quota.limits.items():
                members = (key for key, teams in TEAMS.items() if quota.name in teams)
                assert sum(len(model.pods[key]) * POD_AMOUNTS[key][name] for key in members) <= limit
    assert model.creation_count > 0


def apply_random_change(fleet, rng):
    cluster = rng.choice(list(fleet.clusters.values()))
    started = [name for name in cluster.list_workers() if name in cluster.ray_nodes]
    match rng.choice(["demand", "demand", "busy", "idle", "idle", "replicas", "limit", "time", "restart", "finish"]):
        case "demand":
            task_count = rng.randint(0, 4)
            cluster.demand = ResourceDemand(shapes=build_task_demand(task_count, GPU=1) if task_count else {})
        case "busy" if started:
            cluster.set_busy(rng.choice(started))
        case "idle" if started:
            cluster.set_idle(rng.choice(started))
        case "replicas":
            cluster.edit_spec(0, replicas=rng.randint(2, 3) + len(started))
        case "limit":
            fleet.set_quota("part", "a", "b", limits={"gpu": rng.randint(0, 6)})
        case "time":
            fleet.advance_clock(rng.choice([1, 20]))
        case "restart":
            fleet.restart_operator()
        case "finish":
            cluster.finish_terminating()


@pytest.mark.parametrize("seed", range(6))
def test_clusters_stay_within_limits_and_lose_no_work(seed):
    rng = random.Random(seed)
    teams = [{"name": name, "guaranteed": {"gpu": 2}} for name in "abc"]
    fleet = FleetSimulator(limits={"gpu": 7, "cpu": 9}, teams=teams, preemption=rng.choice(["Never", "Borrowed"]))
    policy = {"scaleDown": {"drainSeconds": 99_999}}
    for name in "abc":
        group = build_gpu_group(
            gpu=rng.choice([1, 2]), numOfHosts=rng.choice([1, 1, 2]), minReplicas=rng.choice([0, 1])
        )
        fleet.add_cluster(name, group, policy=policy).delay_termination = rng.random() < 0.5
    fleet.run_until_stable()
    for _ in range(50):
        apply_random_change(fleet, rng)
        for cluster in rng.choices(list(fleet.clusters.values()), k=3):
            cluster.run_step()
            cluster.start_all()
    fleet.run_until_stable()
    assert [cluster.interrupted_workers for cluster in fleet.clusters.values()] == [[], [], []]
