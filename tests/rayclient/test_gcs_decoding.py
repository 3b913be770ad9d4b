import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.core.ray.state import (
    ActorCounts,
    ClusterResourceState,
    DriverList,
    GangRequest,
    LabelConstraint,
    RayNode,
    ResourceDemand,
    ResourceShape,
)
from rayward.rayclient import protobufs
from rayward.rayclient.errors import InvalidResponseError, RayError, RejectedError
from rayward.rayclient.gcs_decoding import (
    decode_actors,
    decode_cluster_id,
    decode_drivers,
    decode_starting_actor_nodes,
    decode_state,
)
from rayward.rayclient.gcs_encoding import encode_shape
from rayward.rayclient.protobufs import wire
from tests.harness.stub_gcs import build_shape, encode_state

PG = "3f" * 18


def decode_state_fields(**state):
    return decode_state(wire.StateReply(state=wire.State(**state)).SerializeToString())


def build_request(count=1, **resources):
    return wire.CountedRequest(request=wire.Request(resources=resources).SerializeToString(), count=count)


def build_node(pod, status, node_id=b"1", **fields):
    return wire.Node(id=node_id, instance_id=pod, status=status, **fields)


names = st.text("abcCPU-", min_size=1, max_size=4)
amounts = st.dictionaries(names, st.floats(0.0001, 1e12), max_size=3)
rules = st.builds(LabelConstraint, names, st.frozensets(names, max_size=2), st.booleans())
selectors = st.lists(rules, min_size=1, max_size=2, unique_by=lambda rule: rule.key).map(lambda s: tuple(sorted(s)))
shapes = st.builds(
    ResourceShape, amounts.map(lambda a: tuple(sorted(a.items()))), st.lists(selectors, max_size=2).map(tuple)
)
counts = st.dictionaries(shapes, st.integers(1, 10**6), max_size=3)
gangs = st.builds(
    GangRequest,
    id=names,
    strategy=st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
    options=st.lists(st.lists(shapes, min_size=1, max_size=2).map(tuple), min_size=1, max_size=2).map(tuple),
)
nodes = st.builds(
    RayNode,
    id=st.binary(max_size=4),
    pod=names,
    ip=names,
    state=st.sampled_from(["RUNNING", "IDLE", "DRAINING"]),
    total=amounts,
    available=amounts,
    labels=st.dictionaries(names, names, max_size=2),
    placement_groups=st.frozensets(names, max_size=2),
)
states = st.builds(
    ClusterResourceState,
    nodes=st.lists(nodes, max_size=3).map(lambda entries: {entry.pod: entry for entry in entries}),
    demand=st.builds(
        ResourceDemand,
        shapes=counts,
        requested=counts,
        gangs=st.lists(gangs, max_size=2).map(lambda entries: tuple(sorted(entries, key=lambda gang: gang.id))),
    ),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(states)
def test_state_round_trips_through_protobuf(state):
    assert decode_state(encode_state(state)) == state


@settings(derandomize=True, deadline=None, max_examples=150)
@given(states, st.data())
def test_corrupted_reply_is_rejected_or_decodes_to_valid_amounts(state, data):
    reply = bytearray(encode_state(state) + b"\0\0"[: data.draw(st.integers(0, 1))] or b"\1")
    for _ in range(data.draw(st.integers(1, 4))):
        reply[data.draw(st.integers(0, len(reply) - 1))] = data.draw(st.integers(0, 255))
    try:
        corrupted = decode_state(bytes(reply))
    except InvalidResponseError:
        return
    decoded_amounts = [
        amount for entry in corrupted.nodes.values() for amount in (*entry.total.values(), *entry.available.values())
    ]
    decoded_amounts += [amount for entry in corrupted.demand.shapes for _, amount in entry.resources]
    assert all(math.isfinite(amount) and amount >= 0 for amount in decoded_amounts)
    assert all(count > 0 for count in corrupted.demand.shapes.values())


def test_demand_excludes_tasks_inside_a_placement_group():
    requests = [
        build_request(**{f"CPU_group_{PG}": 1, f"bundle_group_{PG}": 0.001}),
        build_request(**{f"CPU_group_0_{PG}": 1}),
        build_request(2, my_group_a=1),
    ]
    assert decode_state_fields(requests=requests).demand.shapes == {build_shape(my_group_a=1): 2}


@pytest.mark.parametrize("amount", [math.nan, math.inf, -1, 1e300])
def test_invalid_amount_is_omitted_from_demand_and_capacity(amount):
    resources = {"CPU": 1, "GPU": amount}
    state = decode_state_fields(
        requests=[build_request(**resources)],
        gangs=[wire.Gang(details=f"{PG}:PACK|PENDING", requests=[build_request(**resources).request])],
        nodes=[build_node("a", protobufs.NODE_IDLE, total=resources, available=resources, idle_ms=-5)],
    )
    assert not state.demand
    assert (state.nodes["a"].total, state.nodes["a"].available) == ({"CPU": 1}, {"CPU": 1})
    assert state.nodes["a"].idle_seconds == 0


def test_request_counts_are_summed_and_saturate():
    requests = [
        build_request(2, CPU=1),
        build_request(3, CPU=1, GPU=0),
        build_request(-1, GPU=1),
        *[build_request(2**62, TPU=1)] * 2,
    ]
    assert decode_state_fields(requests=requests).demand.shapes == {
        build_shape(CPU=1): 5,
        build_shape(TPU=1): 2**31 - 1,
    }


def test_empty_first_selector_matches_any_node():
    empty = wire.CountedRequest(request=encode_shape(build_shape({}, {"zone": "a"}, CPU=1)), count=1)
    last = wire.CountedRequest(request=encode_shape(build_shape({"zone": "a"}, {}, CPU=1)), count=1)
    assert decode_state_fields(requests=[empty, last]).demand.shapes == {
        build_shape(CPU=1): 1,
        build_shape({"zone": "a"}, {}, CPU=1): 1,
    }


def test_gangs_decode_when_an_old_ray_omits_options_or_details():
    old = wire.Gang(details=f"{PG}:STRICT_SPREAD|PENDING", requests=[encode_shape(build_shape(CPU=1))] * 2)
    assert decode_state_fields(gangs=[old, wire.Gang()]).demand.gangs == (
        GangRequest(id=PG, strategy="STRICT_SPREAD", options=((build_shape(CPU=1),) * 2,)),
    )


def test_demand_is_empty_when_request_resources_was_cleared():
    assert not decode_state_fields(constraints=[wire.Constraint()]).demand


@pytest.mark.parametrize("order", [1, -1])
def test_pod_takes_the_state_of_its_busiest_node(order):
    statuses = [protobufs.NODE_DEAD, protobufs.NODE_RUNNING, protobufs.NODE_IDLE]
    listed = [build_node("a", status, bytes([status])) for status in statuses]
    assert decode_state_fields(nodes=listed[::order]).nodes["a"].state == "RUNNING"


def test_node_defaults_to_running_and_its_ip_when_status_and_name_are_unknown():
    assert decode_state_fields(nodes=[build_node("", 99, ip="127.0.0.9", idle_ms=10**6)]).nodes == {
        "127.0.0.9": RayNode(id=b"1", pod="", ip="127.0.0.9", state="RUNNING")
    }


def test_topology_strategy_is_decoded_with_the_assigned_domain():
    domain = wire.Selector(rules=[wire.LabelRule(key="rack", operator=protobufs.LABEL_IN, values=["a"])])
    locality = wire.Locality(rule=wire.LocalityRule(key="rack", strategy=protobufs.STRICT_PACK), selector=domain)
    option = wire.Bundles(requests=[encode_shape(build_shape(CPU=1))], locality=locality)
    (gang,) = decode_state_fields(gangs=[wire.Gang(details="g:PACK|RESCHEDULING", options=[option])]).demand.gangs
    assert (gang.topology_label, gang.options) == ("rack", ((build_shape({"rack": "a"}, CPU=1),),))


def test_demand_is_truncated_when_it_has_too_many_shapes():
    in_placement_group = build_request(**{f"CPU_group_{PG}": 1})
    requests = [*[in_placement_group] * 50_001, *(build_request(memory=amount) for amount in range(1, 50_010))]
    assert len(decode_state_fields(requests=requests).demand.shapes) == 50_000


def test_state_is_rejected_when_it_has_too_many_nodes():
    with pytest.raises(InvalidResponseError, match="50,000"):
        decode_state_fields(nodes=[wire.Node()] * 50_001)


def test_driver_list_excludes_internal_jobs_and_records_the_last_end_time():
    internal = wire.JobConfig(namespace="_ray_internal_dashboard")
    jobs = [
        wire.Job(driver_address=wire.Address(ip="127.0.0.2")),
        wire.Job(driver_ip="127.0.0.3"),
        wire.Job(driver_ip="127.0.0.4", config=internal),
        wire.Job(is_dead=True, end_ms=9000, config=internal),
        wire.Job(is_dead=True, end_ms=5000, driver_ip="127.0.0.5"),
        wire.Job(is_dead=True, end_ms=2000),
    ]
    assert decode_drivers(wire.JobsReply(jobs=jobs).SerializeToString()) == DriverList(
        ips=frozenset({"127.0.0.2", "127.0.0.3"}), last_ended_at=5
    )


def test_failed_reply_raises_instead_of_decoding_as_empty():
    with pytest.raises(RejectedError):
        decode_drivers(wire.JobsReply(status=wire.Status(code=5)).SerializeToString())
    with pytest.raises(RayError):
        decode_cluster_id(b"")


def test_actor_is_restartable_when_it_has_remaining_restarts():
    def build_actor(node_id, state=protobufs.ACTOR_ALIVE, **fields):
        return wire.Actor(state=state, address=wire.Address(node_id=node_id), **fields)

    actors = [
        build_actor(b"a", max_restarts=-1, restarts=7),
        build_actor(b"a", max_restarts=1, restarts=1, preemptions=1),
        build_actor(b"a", max_restarts=1, restarts=1),
        build_actor(b"b"),
        build_actor(b"c", state=4),
        build_actor(b"d", state=protobufs.ACTOR_PENDING_CREATION),
        build_actor(b"d", state=protobufs.ACTOR_RESTARTING),
        build_actor(b"", state=protobufs.ACTOR_PENDING_CREATION),
        build_actor(b"e", name="SERVE_PROXY_ACTOR-e"),
    ]
    reply = wire.ActorsReply(actors=actors).SerializeToString()
    assert decode_starting_actor_nodes(reply) == [b"d", b"d"]
    assert decode_actors(reply) == {
        b"a": ActorCounts(restartable=2, unrestartable=1),
        b"b": ActorCounts(unrestartable=1),
        b"e": ActorCounts(unrestartable=1, serve_proxies=1),
    }


@pytest.mark.parametrize(("gang_state", "is_listed"), [("PENDING", True), ("RESCHEDULING", False)])
def test_tasks_of_placement_group_are_listed_only_while_it_was_never_placed(gang_state, is_listed):
    gang = wire.Gang(details=f"{PG}:PACK|{gang_state}", requests=[encode_shape(build_shape(CPU=1))])
    resources = {f"CPU_group_0_{PG}": 1, f"bundle_group_{PG}": 0.001}
    requests = [build_request(**resources), build_request(**{f"CPU_group_{'0' * 36}": 1})]
    demand = decode_state_fields(gangs=[gang], requests=requests).demand
    assert (demand.shapes, demand.gang_tasks) == ({}, {PG: {build_shape(**resources)}} if is_listed else {})
