"""Finds the stored task that a run carries on, by the files that its builds and its reference read.

Which headers a build reads is known only afterwards. So a task records them, and is taken up again while all are as
they were.
"""

import dataclasses
import os
import socket

from farm.db.run_storage import RunStorage
from farm.records.digest import differing, digest
from farm.records.task import Origin, Task
from farm.tuning.measurer import Measurer


async def identified(task: Task, measurer: Measurer, storage: RunStorage, is_local: bool) -> Task:
    problem, kernel = measurer.problem, measurer.problem.kernel
    opened = {
        path: its for path, its in (await measurer.opened()).items() if os.path.realpath(path) not in kernel.files
    }
    # By name and content, so that moving the folder changes nothing. A file's operator may depend on what it reads.
    depends = sorted((os.path.basename(path), its) for path, its in opened.items())
    definition = problem.operator if kernel.generator and kernel.generator.files else None
    revision = task.revision + (f".r{digest(depends, definition)[:6]}" if depends or definition else "")
    host = socket.gethostname() if is_local else None
    origin = Origin(os.path.realpath(kernel.path), {**kernel.files, **opened}, host) if kernel.path else None
    task = dataclasses.replace(task, revision=revision, opened=opened, origin=origin)

    stored = storage.reads_by_revision(task)
    now = await measurer.digests({path for reads in stored.values() for path in reads})
    changed = {its: differing(reads, now) for its, reads in stored.items()}
    if fitting := [its for its, paths in changed.items() if not paths]:
        measurer.reads = dict(stored[revision := fitting[0]])
    elif stored:
        revision += f".h{digest({path: now[path] for paths in changed.values() for path in paths})[:6]}"
    return dataclasses.replace(task, revision=revision)
