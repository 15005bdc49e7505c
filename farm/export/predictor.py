"""The `predictor.json` of a Triton kernel's export, from which `farm.use` predicts the configs of untuned keys."""

import json
import random
from collections.abc import Sequence

from farm.db import queries
from farm.db.database import Database
from farm.db.queries import Row
from farm.db.tables import IMPORTED
from farm.records import portable_logs
from farm.results import versions
from farm.results.experience import experience
from farm.search.predictor import subsets
from farm.search.predictor.model import Predictor

_TRIALS = 8000


def predictor_file(database: Database, winners: Sequence[Row]) -> bytes:
    every = queries.tasks_with_winners(database, winners[0]["kernel"])
    own = [row for row in versions.current(every) if row["version"] == IMPORTED]
    own += versions.of_version(every, winners[0]["version"])
    known = experience(database, every, own, any(row["evidence"] == "estimated" for row in winners))
    logs = subsets.first(random.Random(0).sample(list(known.logs), len(known.logs)), _TRIALS, _TRIALS)
    described = portable_logs.to_json(logs)
    described["unsound"] = [each.config for each in sorted(known.unsound, key=str) if not each.transforms]
    described["settings"] = Predictor(portable_logs.from_json(described), settings=known.settings).settings.to_json()
    return json.dumps(described, separators=(",", ":")).encode() + b"\n"
