"""One cluster's pod creations that the API server may still apply."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rayward.api.quota import ReservedPods
from rayward.core.quota.amounts import Amounts, add_amounts, format_amounts, merge_maximums, parse_amounts

UNCERTAIN_CREATION_SECONDS = 60
"""How long a creation with an unknown result counts. It is the API server's default request timeout."""


@dataclass(slots=True)
class _UncertainCreation:
    amounts: Amounts
    deadline: float
    is_repeated: bool = False
    """Whether another request has the same name. Then the pod's existence does not show that this one was applied."""


@dataclass(slots=True)
class PendingCreations:
    """Keys are name suffixes. Requests with one name count once, because all but one of them conflict."""

    planned: dict[str, Amounts] = field(default_factory=dict)
    """Those of the latest plan that have not started. They are stored early, so that one write covers all."""
    started: dict[str, Amounts] = field(default_factory=dict)
    uncertain: dict[str, _UncertainCreation] = field(default_factory=dict)
    existing: set[str] = field(default_factory=set)
    """Those of `uncertain` whose names a pod has now. They count again once it is deleted."""

    def is_empty(self) -> bool:
        return not (self.planned or self.started or self.uncertain)

    def find_deadline(self) -> float | None:
        return min((creation.deadline for creation in self.uncertain.values()), default=None)

    def sum_amounts(self, additional: Mapping[str, Amounts] = frozendict(), *, with_uncertain: bool = True) -> Amounts:
        """Sum the creations whose pods do not exist, and the `additional` ones."""
        by_suffix = self.started | dict(additional)
        for suffix, creation in self.uncertain.items() if with_uncertain else ():
            if suffix not in self.existing:
                by_suffix[suffix] = merge_maximums(creation.amounts, by_suffix.get(suffix, {}))
        total: dict[str, float] = {}
        for amounts in by_suffix.values():
            add_amounts(total, amounts)
        return total

    def start_creation(self, suffix: str, amounts: Amounts) -> None:
        self.planned.pop(suffix, None)
        self.started[suffix] = amounts
        if creation := self.uncertain.get(suffix):
            creation.is_repeated = True

    def add_uncertain(self, suffix: str, amounts: Amounts, deadline: float, *, is_repeated: bool = False) -> None:
        if earlier := self.uncertain.get(suffix):
            amounts, is_repeated = merge_maximums(earlier.amounts, amounts), is_repeated or earlier.is_repeated
            deadline = max(deadline, earlier.deadline)
        self.uncertain[suffix] = _UncertainCreation(amounts, deadline, is_repeated)

    def inherit_pods(self, reserved: Iterable[ReservedPods], deadline: float) -> None:
        for pods in reserved:
            amounts = parse_amounts(pods.requests)
            for suffix in pods.name_suffixes:
                self.add_uncertain(suffix, amounts, deadline, is_repeated=pods.repeated)

    def observe_pods(self, pod_names: Iterable[str]) -> None:
        """Record that exactly the pods `pod_names` exist."""
        self.existing = set()
        for name in pod_names if self.uncertain else ():
            self.observe_pod(get_name_suffix(name))

    def observe_pod(self, suffix: str) -> None:
        if (creation := self.uncertain.get(suffix)) and creation.is_repeated:
            self.existing.add(suffix)
        elif creation:
            del self.uncertain[suffix]

    def expire_uncertain(self, now: float) -> None:
        self.uncertain = {suffix: creation for suffix, creation in self.uncertain.items() if now < creation.deadline}

    def is_repeated(self, suffix: str) -> bool:
        """Return whether a request for `suffix` that starts now, or has started, repeats an uncertain one."""
        creation = self.uncertain.get(suffix)
        return creation is not None and (creation.is_repeated or suffix in self.planned)

    def build_reserved_pods(self, limit_names: Iterable[str]) -> tuple[ReservedPods, ...]:
        """Group the creations that use one of `limit_names` by their requests."""
        groups: defaultdict[tuple[frozendict[str, str], bool], list[str]] = defaultdict(list)
        for suffix, amounts in sorted(self._iter_amounts(), key=lambda pair: pair[0]):
            if requests := format_amounts(amounts, limit_names):
                groups[frozendict(requests), self.is_repeated(suffix)].append(suffix)
        return tuple(
            ReservedPods(requests=dict(requests), name_suffixes=tuple(suffixes), repeated=is_repeated)
            for (requests, is_repeated), suffixes in groups.items()
        )

    def _iter_amounts(self) -> Iterator[tuple[str, Amounts]]:
        by_suffix = self.planned | self.started
        for suffix, creation in self.uncertain.items():
            by_suffix[suffix] = merge_maximums(creation.amounts, by_suffix.get(suffix, {}))
        return iter(by_suffix.items())


def get_name_suffix(pod_name: str) -> str:
    """Return the part of `pod_name` that distinguishes it within its cluster."""
    return pod_name.rpartition("-")[2]
