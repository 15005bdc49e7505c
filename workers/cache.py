"""A node's builds, kept by the content of the job that made them."""

import dataclasses
import pickle

from farm.records.digest import digest, file_digests
from farm.records.job import Build, BuildJob
from farm.workers.version import code_key
from ptxopt.file_cache import FileCache


def _key(job: BuildJob) -> str:
    return digest(code_key(), dataclasses.replace(job, timeout_s=0, base=None, has_own_timeout=False, siblings=()))


def cached_build(cache: FileCache, job: BuildJob) -> Build | None:
    """None too if a header or a library that it read has changed."""
    build: Build | None = pickle.loads(body) if (body := cache.get(_key(job))) else None
    return build if build and file_digests(build.reads) == build.reads else None


def keep_build(cache: FileCache, job: BuildJob, build: Build) -> None:
    cache.put(_key(job), pickle.dumps(build))
