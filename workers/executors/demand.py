"""What the jobs that wait would need reserved, and which nodes could give it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.records.device import DeviceType
from farm.workers.executors.membership import Membership
from farm.workers.executors.messages import Pool, Seek
from farm.workers.executors.survey import CPU, GPU, Survey
from farm.workers.executors.worker import Place, soundest


@dataclass(frozen=True)
class Demand:
    """For `count` more leases of a kind: each is one GPU, or `amount` cores."""

    key: str  # demands with the same one share their requests, whichever target they come from
    resource: str
    count: int
    known: frozenset[str]  # the nodes of which it is known whether they suit
    room: Mapping[str, int] = field(default_factory=dict)  # for those that do, how many more leases each could give
    amount: int = 1
    topping_up: Mapping[str, int] = field(default_factory=dict)  # smaller amounts, where some of the cores are held
    is_starved: bool = True  # whether none is held
    may_grow: bool = False  # whether it is worth another node even if some is held
    accelerator: str | None = None
    limit: float = math.inf  # that the user's cap sets on `count`


def _known(members: Membership) -> frozenset[str]:
    return frozenset(members.states).difference(members.unsurveyed)


def _device_key(device_type: DeviceType) -> str:
    return f"device {device_type.device.name} {device_type.device.driver}"


def _first_nodes(places: list[Place], count: float, survey: Survey) -> list[Place]:
    """Of one place on each node, `count`: those that are held, and then those that have most free."""

    def rank(place: Place) -> tuple[bool, float]:
        is_held = place.state.holding.reserved_cores > 0
        return not is_held, 0 if is_held else -survey.nodes[place.state.node_id].free.get(CPU, 0)

    return places if len(places) <= count else sorted(places, key=rank)[: int(count)]


def for_builds(members: Membership, key: str, waiting: int, most_devices: float) -> Demand:
    """Builds start a node only if there is no other way: Ray may well pick one with GPUs for its cores."""
    places = soundest(members.builders[key])
    if members.devices[key][0].is_timed_on_cores:  # each of these nodes is one of the devices
        places = _first_nodes(places, most_devices, members.survey)
    idle = sum(max(min(each.slots, each.state.holding.cores) - each.state.holding.busy_cores, 0) for each in places)
    room = {each.state.node_id: max(each.slots - each.state.holding.reserved_cores, 0) for each in places}
    is_starved = not any(each.state.holding.cores for each in places)
    return Demand(f"build {key}", CPU, waiting - idle, _known(members), room, is_starved=is_starved)


def for_devices(members: Membership, key: str, threads: int, waiting: int, most_devices: float) -> Demand:
    """Nodes are started for GPUs as long as jobs wait, but for CPUs only up to a number that the user gave."""
    device_type, accelerator = members.seen[key]
    every = members.devices[key]
    places = soundest([each for each in every if each.device and each.device.cores >= threads])
    is_starved = not any(each.state.holding.has(each.use(threads)) for each in places)
    demand = Demand(_device_key(device_type), CPU, 0, _known(members), is_starved=is_starved)
    room = Counter(dict.fromkeys((each.state.node_id for each in places), 0))
    if device_type.device.is_gpu:
        room.update(each.state.node_id for each in places if each.gpu not in each.state.holding.reserved_gpus)
        idle = sum(each.state.holding.admits(each.use(threads)) for each in places)
        held = sum(each.gpu in each.state.holding.reserved_gpus for each in every)
        count, limit = int(min(waiting - idle, most_devices - held)), most_devices - held
        return dataclasses.replace(
            demand, resource=GPU, count=count, room=room, may_grow=True, accelerator=accelerator, limit=limit
        )
    wanted = int(min(waiting, most_devices - sum(each.busy for each in every)))
    if device_type.device.is_simulated:  # each job takes a core, as a build does
        unused = Counter(each.state for each in places if not each.busy)
        for state, devices in unused.items():
            assert state.report is not None
            idle = min(devices, max(state.holding.cores - state.holding.busy_cores, 0))
            room[state.node_id] = max(min(devices - idle, state.report.cores - state.holding.reserved_cores), 0)
            wanted -= idle
        return dataclasses.replace(demand, count=wanted, room=room, may_grow=len(every) < most_devices < math.inf)
    places = _first_nodes(places, most_devices, members.survey)
    lacking = {each.state.node_id: max(threads - each.state.holding.cores, 0) for each in places}
    return dataclasses.replace(
        demand,
        key=f"{demand.key} on {threads} cores",
        count=wanted - sum(not each.busy and not lacking[each.state.node_id] for each in places),
        room={node_id: int(cores > 0) for node_id, cores in lacking.items()},
        amount=threads,
        topping_up=lacking,
        may_grow=len(places) < most_devices < math.inf,
        limit=most_devices - sum(not cores for cores in lacking.values()),
    )


def for_absent(members: Membership, key: str) -> Demand:
    """For a device type whose last device, or last node that builds, has gone."""
    (device_type, accelerator), known = members.seen[key], _known(members)
    wanted, reports = device_type.device, [state.report for state in members.states.values() if state.report]
    present = {(each.name, each.driver) for report in reports for each in report.devices}
    if wanted.is_gpu and (wanted.name, wanted.driver) not in present:  # its node may well build too
        return Demand(_device_key(device_type), GPU, 1, known, accelerator=accelerator)
    return Demand(f"build {key}", CPU, 1, known)


def for_seek(members: Membership, seek: Seek) -> list[Demand]:
    """For what no node has declared."""
    nodes, known = members.survey.nodes.values(), _known(members)
    if seek.is_gpu and not any(
        each.declared.get(GPU) and seek.accelerator in (None, each.accelerator) for each in nodes
    ):
        return [Demand(f"any {seek.accelerator} GPU", GPU, 1, known, accelerator=seek.accelerator)]
    return [] if any(each.declared.get(CPU) for each in nodes) else [Demand("any core", CPU, 1, known)]


def within_reach(members: Membership, key: str, most_devices: float) -> Pool:
    """The part of a pool that the run holds or could reserve now. The search sizes its work by that."""
    pool, nodes = members.placement.pools[key], members.survey.nodes

    def cores(place: Place) -> float:
        holding = place.state.holding
        return math.inf if holding.is_whole else holding.cores + nodes[place.state.node_id].free.get(CPU, 0) // 1

    devices = 0.0
    for node_id, places in _by_node(members.devices[key]).items():
        if places[0].gpu is None or places[0].state.holding.is_whole:
            devices += min(len(places), cores(places[0]))
        else:
            held = sum(each.gpu in each.state.holding.gpus for each in places)
            devices += min(len(places), held + nodes[node_id].free.get(GPU, 0) // 1)
    builders = members.builders[key]
    if members.devices[key][0].is_timed_on_cores:
        builders = _first_nodes(builders, most_devices, members.survey)
    slots = sum(min(each.slots, cores(each)) for each in builders)
    return dataclasses.replace(pool, devices=max(int(min(devices, most_devices)), 1), build_slots=max(int(slots), 1))


def _by_node(places: list[Place]) -> dict[str, list[Place]]:
    found: dict[str, list[Place]] = {}
    for place in places:
        found.setdefault(place.state.node_id, []).append(place)
    return found
