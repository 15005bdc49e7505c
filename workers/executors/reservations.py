"""Reserves from a shared cluster what a run's jobs wait for, and gives back what they no longer use."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from farm.workers.executors.demand import Demand
from farm.workers.executors.holding import Holding
from farm.workers.executors.inbox import Inbox
from farm.workers.executors.survey import CPU, GPU, Ask, Grant, Lease, Survey
from farm.workers.executors.turns import owed_to_waiters

LINGER_S = 3.0  # for which a lease may go unused. A GPU's next job would need a new context
TURN_S = 20.0  # for which another job waits before it is given some of what the run holds
_STAND_BACK_S = 3.0  # after that the run asks for nothing, so that the other job can take it
_DIRECT_S = 3.0  # a request for what looked free is withdrawn after this long
_REQUEST_S = 0.1  # and this much later for each other one, since the cluster serves them in turn
_QUEUED = 32  # requests of a kind that wait at the cluster, at most
_SMOOTHING_S = 2.0  # so that a moment's backlog starts no node
_MISSES, _MISS_S = 3, 600.0  # after so many new nodes of the wrong kind within that time, no more are asked for

# Has every worker of a node end its processes on a GPU, and returns those calls.
Vacate = Callable[[str, str], list[Future[Any]]]


@dataclass(eq=False)
class _Entry:
    ask: Ask
    lease: Lease
    key: str  # of its demand
    is_direct: bool  # for one node, which had it free
    used_at: float = field(default_factory=time.monotonic)
    grant: Grant | None = None
    granted_at: float = math.inf
    has_arrived: bool = False  # on a node that its demand knows
    is_closed: bool = False  # to new jobs
    is_owed: bool = False  # to a job that waits
    vacating: list[Future[Any]] | None = None


class Reservations:
    """A lease is closed to new jobs, then its jobs and their processes end, and only then is it released.

    What a node has free is asked for directly, on the nodes in use first, so that the others stay idle. The rest is
    queued at the cluster, where it waits for other jobs, and where an autoscaler sees it.
    """

    def __init__(self, request: Callable[[Ask], Lease], inbox: Inbox, vacate: Vacate) -> None:
        self._request, self._inbox, self._vacate = request, inbox, vacate
        self.holdings = defaultdict[str, Holding](Holding)
        self._entries: dict[_Entry, None] = {}
        self._survey, self._free = Survey({}), defaultdict[tuple[str, str], float](float)
        self._backlog: dict[str, float] = {}
        self._misses = defaultdict[str, list[float]](list)
        self._balanced_at = time.monotonic()
        self._owed_since = math.inf
        self._stands_back_until = dict.fromkeys((CPU, GPU), 0.0)

    def on_survey(self, survey: Survey) -> None:
        self._survey = survey
        self._free.clear()
        for node_id, node in survey.nodes.items():
            self._free.update({(node_id, name): node.free.get(name, 0) for name in (CPU, GPU)})
        for entry in list(self._entries):
            if entry.grant and entry.grant.node_id not in survey.nodes and entry.granted_at < survey.began:
                self._release(entry)  # its node has gone, and the cluster would move it to another
        for node_id in self.holdings.keys() - survey.nodes.keys():
            if not any(entry.grant and entry.grant.node_id == node_id for entry in self._entries):
                del self.holdings[node_id]
        self._take_turns()

    def balance(self, demands: Sequence[Demand], starting: Collection[str]) -> None:
        """`starting` are the nodes whose workers are not ready yet. What is held there is kept for them."""
        then, self._balanced_at = self._balanced_at, time.monotonic()
        self._give_back(starting)
        largest = {each.key: each for each in sorted(demands, key=lambda each: each.count)}
        asked = defaultdict[str, list[_Entry]](list)
        for entry in self._entries:
            demand, node_id = largest.get(entry.key), entry.grant and entry.grant.node_id
            # While its node is unknown, or seems to be failing, a lease counts as asked for, and is not replaced.
            if node_id is None or (demand and node_id not in demand.known):
                asked[entry.key].append(entry)
            elif demand and not entry.has_arrived:
                entry.has_arrived = True
                self._misses[entry.key] += [self._balanced_at] * (entry.ask.may_grow and node_id not in demand.room)
        weight = 1 - math.exp((then - self._balanced_at) / _SMOOTHING_S)
        for key in {*largest, *self._backlog, *asked}:
            demand = largest.get(key)
            if demand and self._balanced_at < self._stands_back_until[demand.resource]:
                self._withdraw(asked[key])
                continue
            unmet = self._ask_directly(demand, asked[key]) if demand else 0
            backlog = self._backlog[key] = (1 - weight) * self._backlog.get(key, 0) + weight * unmet
            if demand:
                self._queue(demand, asked[key], unmet, backlog)
            elif backlog < 0.2:
                self._withdraw(asked[key])
                del self._backlog[key]

    def _ask_directly(self, demand: Demand, asked: list[_Entry]) -> int:
        """Returns how much of the demand is neither met nor about to be."""
        direct = Counter(node_id for each in asked if each.is_direct for node_id in each.ask.nodes)
        queued = [each for each in asked if not (each.is_direct or each.lease.is_placed)]
        unmet = max(demand.count - len(asked) + len(queued), 0)

        def rank(node_id: str) -> tuple[bool, bool, bool, float]:
            """Nodes in use come first, and for cores, those without GPUs."""
            holding, has_gpus = self.holdings[node_id], bool(self._survey.nodes[node_id].declared.get(GPU))
            is_held = direct[node_id] or (holding.gpus if demand.resource == GPU else holding.cores)
            return not is_held, not (holding.cores or holding.gpus), has_gpus, -self._free[node_id, demand.resource]

        for node_id in sorted(filter(demand.room.get, demand.room), key=rank) if unmet else ():
            amount = demand.topping_up.get(node_id, demand.amount)
            free = int(self._free[node_id, demand.resource] // amount)
            # A queued request takes what comes free by itself, unless it is for more than this node lacks.
            for _ in range(
                min(unmet - len(queued) * (amount == demand.amount), demand.room[node_id] - direct[node_id], free)
            ):
                self._free[node_id, demand.resource] -= amount
                self._ask(Ask(demand.resource, amount, frozenset([node_id])), demand.key, is_direct=True)
                unmet -= 1
        return unmet

    def _queue(self, demand: Demand, asked: list[_Entry], unmet: int, backlog: float) -> None:
        misses = self._misses[demand.key] = [at for at in self._misses[demand.key] if self._balanced_at - at < _MISS_S]
        least = int(demand.is_starved and unmet == demand.count > 0)
        if self._survey.can_grow and (demand.may_grow or least) and len(misses) < _MISSES:
            ask = Ask(demand.resource, demand.amount, demand.known.difference(demand.room), True, demand.accelerator)
            most = _QUEUED if demand.may_grow else 1
        else:
            ask = Ask(demand.resource, demand.amount, frozenset(demand.room))
            most = min(_QUEUED, sum(demand.room.values()))
        queued = [each for each in asked if not (each.is_direct or each.lease.is_placed)]
        most = int(max(min(most, demand.limit - (demand.count - unmet)), 0))
        kept = [each for each in queued if each.ask == ask][: min(most, max(math.ceil(backlog - 0.2), least))]
        self._withdraw([each for each in queued if each not in kept])
        for _ in range(min(most, unmet, max(round(backlog), least)) - len(kept)):
            self._ask(ask, demand.key, is_direct=False)

    def _ask(self, ask: Ask, key: str, is_direct: bool) -> None:
        self._entries[entry := _Entry(ask, self._request(ask), key, is_direct)] = None
        self._inbox.then(entry.lease.granted, self._on_grant, entry)

    def _withdraw(self, entries: Sequence[_Entry]) -> None:
        for entry in entries:
            if not entry.lease.is_placed:
                self._release(entry)

    def _on_grant(self, entry: _Entry, done: Future[Grant]) -> None:
        if entry not in self._entries:
            return
        if done.exception():
            self._release(entry)
            return
        entry.grant, entry.granted_at = (grant := done.result()), time.monotonic()
        entry.used_at, holding = entry.granted_at, self.holdings[grant.node_id]
        if not entry.is_direct:
            self._free[grant.node_id, entry.ask.resource] -= entry.ask.amount
        if grant.gpu is None:
            holding.cores += entry.ask.amount
            holding.reserved_cores += entry.ask.amount
        else:
            holding.gpus.add(grant.gpu)
            holding.reserved_gpus.add(grant.gpu)

    def _give_back(self, starting: Collection[str]) -> None:
        now, used = self._balanced_at, {node_id: each.collect_use() for node_id, each in self.holdings.items()}
        counted, ungranted = Counter[str](), sum(entry.grant is None for entry in self._entries)
        for entry in list(self._entries):
            if (grant := entry.grant) is None:
                if entry.is_direct and now - entry.used_at > _DIRECT_S + _REQUEST_S * ungranted:
                    self._withdraw([entry])
                continue
            if not entry.is_closed:
                cores, gpus = used[grant.node_id]
                is_used = counted[grant.node_id] < cores if grant.gpu is None else grant.gpu in gpus
                counted[grant.node_id] += entry.ask.amount * (grant.gpu is None)
                if is_used or grant.node_id in starting or grant.node_id not in self._survey.nodes:
                    entry.used_at = now
                elif now - entry.used_at > LINGER_S:
                    self._close(entry, grant)
            if entry.is_owed:
                self._stands_back_until[entry.ask.resource] = now + _STAND_BACK_S
            if entry.is_closed and self._is_vacant(entry, grant):
                self._release(entry)
                self._free[grant.node_id, entry.ask.resource] += entry.ask.amount

    def _close(self, entry: _Entry, grant: Grant) -> None:
        entry.is_closed, holding = True, self.holdings[grant.node_id]
        if grant.gpu is None:
            holding.cores -= entry.ask.amount
        else:
            holding.gpus.discard(grant.gpu)

    def _is_vacant(self, entry: _Entry, grant: Grant) -> bool:
        holding = self.holdings[grant.node_id]
        if self._balanced_at < holding.unsettled_until or grant.gpu in holding.busy_gpus:
            return False
        if grant.gpu is None:
            return holding.needed_cores <= holding.reserved_cores - entry.ask.amount
        if entry.vacating is None:
            entry.vacating = self._vacate(grant.node_id, grant.gpu)
        if any(call.done() and call.exception() for call in entry.vacating):
            entry.vacating, holding.unsettled_until = None, self._balanced_at + LINGER_S
        return entry.vacating is not None and all(call.done() for call in entry.vacating)

    def _release(self, entry: _Entry) -> None:
        del self._entries[entry]
        entry.lease.release()
        if grant := entry.grant:
            if not entry.is_closed:
                self._close(entry, grant)
            if grant.gpu is None:
                self.holdings[grant.node_id].reserved_cores -= entry.ask.amount
            else:
                self.holdings[grant.node_id].reserved_gpus.discard(grant.gpu)

    def _take_turns(self) -> None:
        owed, now = owed_to_waiters(self._survey, self.holdings), time.monotonic()
        self._owed_since = min(self._owed_since, now) if owed else math.inf
        if now - self._owed_since < TURN_S:
            return
        self._owed_since = math.inf
        for entry in reversed(self._entries):
            if (grant := entry.grant) and not entry.is_closed and owed[grant.node_id, entry.ask.resource] > 0:
                owed[grant.node_id, entry.ask.resource] -= entry.ask.amount
                entry.is_owed = True
                self._close(entry, grant)
