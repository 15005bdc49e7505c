"""Which candidates a prediction chooses among: those that are known to work."""

import collections
from collections.abc import Collection, Sequence

from farm.records.candidate import Candidate
from farm.records.log import Log

_OF_A_TASK, _MOST = 64, 2000


def proven(logs: Sequence[Log], unsound: Collection[Candidate], device: str) -> list[Candidate]:
    """The fast ones of all the logs, the best placed first, but for those that have only ever failed on `device`."""
    places: dict[Candidate, int] = {}
    here: dict[Candidate, bool] = collections.defaultdict(bool)
    for log in logs:
        timed = sorted((each for each in log.observations if each.time_ms), key=lambda each: each.time_ms or 0)
        for place, each in enumerate(timed[:_OF_A_TASK]):
            places[each.candidate] = min(place, places.get(each.candidate, place))
        for each in log.observations if log.subject.device == device else ():
            here[each.candidate] |= bool(each.time_ms)
    sound = (each for each in places if each not in unsound and here.get(each, True))
    return sorted(sound, key=lambda each: (places[each], str(each)))[:_MOST]
