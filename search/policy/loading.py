"""Opening the policy that a user names. Nothing here imports torch unless there is one."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from farm.records.spelling import option
from farm.search.policy import require_torch

if TYPE_CHECKING:
    from farm.search.policy.file import Policy


def load_policy(path: str | os.PathLike[str] | None) -> "Policy | None":
    if path is None:
        return None
    require_torch(option("policy"))
    from farm.search.policy import file

    return file.load(Path(path))


def caveat(policy: "Policy | None", kernel: str, has_transforms: bool, objective: str = "time") -> str | None:
    """Why the policy will be of less use on this kernel than its user may expect."""
    if policy is not None and policy.advisor is not None and not has_transforms:
        return f"{policy.name} picks only PTX transforms, and none are searched here"
    if policy is not None and policy.advisor is None and not policy.knows(kernel):
        return f"{policy.name} was not trained on {kernel!r}, so it starts with no preference among its values"
    if policy is not None and policy.advisor is None and objective not in policy.objectives(kernel):
        return f"{policy.name} was not trained on {kernel!r} for {objective}, so its preferences may mislead"
    return None
