"""What a run hands over to other jobs that wait. Ray takes nothing back, so they would wait for a whole sweep."""

import math
from collections import Counter
from collections.abc import Mapping

from farm.workers.executors.holding import Holding
from farm.workers.executors.survey import CPU, GPU, Survey


def owed_to_waiters(survey: Survey, holdings: Mapping[str, Holding]) -> Counter[tuple[str, str]]:
    """By node and resource, what would let waiting requests run: up to half of what is held, or enough for one.

    The last GPU or core goes only to another reservation. A stream of tasks would never let go of it.
    """
    held = Counter[tuple[str, str]]()
    for node_id in holdings.keys() & survey.nodes.keys():
        held[node_id, CPU], held[node_id, GPU] = holdings[node_id].cores, len(holdings[node_id].gpus)
    whole = {name: sum(count for (_, its), count in held.items() if its == name) for name in (CPU, GPU)}
    owed, given = Counter[tuple[str, str]](), Counter[str]()
    for waiter in survey.waiters:
        left = waiter.count
        for node_id in sorted({node_id for node_id, _ in +held}):
            free = dict(survey.nodes[node_id].free)
            while left:
                lacking = +Counter({name: math.ceil(its - free.get(name, 0)) for name, its in waiter.resources.items()})
                if any(count > held[node_id, name] - owed[node_id, name] for name, count in lacking.items()):
                    break
                most = {
                    name: whole[name] // 2 if owed else whole[name] - (not waiter.is_reservation) for name in lacking
                }
                if not lacking or any(given[name] + count > most[name] for name, count in lacking.items()):
                    break
                owed.update({(node_id, name): count for name, count in lacking.items()})
                given.update(lacking)
                free |= {name: free.get(name, 0) + lacking[name] - its for name, its in waiter.resources.items()}
                left -= 1
    return owed
