"""Waits for a cluster to start the first node that a run can use."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from farm.records.spelling import option
from farm.targets.selection import accelerator_type, needs_gpu
from farm.text.formatting import duration_text
from farm.tuning.executor_client import ExecutorClient
from farm.workers.executors.messages import ClusterState
from farm.workers.target import Target

WAIT_S = 600.0  # for a node, or for a device that other jobs hold
_QUIET_S = 1.0  # a wait that is shorter gets no message


async def first_state(
    client: ExecutorClient,
    target: Target,
    wanted: str | None,
    fits: Callable[[ClusterState], object],
    wait_s: float | None,
    warn: Callable[[str], None],
) -> tuple[ClusterState, str]:
    """The first state that `fits`, or else the last, with a line on the wait if its time ran out.

    Unless the user gave `wait_s`, only a cluster with an autoscaler is waited for.
    """

    def is_worth_a_wait(state: ClusterState) -> bool:
        return not fits(state) and (wait_s is not None or state.can_grow)

    if not is_worth_a_wait(state := await client.next_state()):
        return state, ""
    is_gpu, limit_s = needs_gpu(wanted, target), wait_s or WAIT_S
    accelerator = accelerator_type(wanted, state.accelerators) if is_gpu else None
    what = f"a GPU of the accelerator type {accelerator}" if accelerator else "a GPU" if is_gpu else "cores"
    text = f"waiting up to {duration_text(limit_s)} for a node with {what}; `ray status` shows what Ray is starting"
    message = asyncio.get_running_loop().call_later(_QUIET_S, warn, text)
    seek = asyncio.create_task(client.seek(is_gpu, accelerator))
    news: asyncio.Task[Any] = seek
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while is_worth_a_wait(client.state) and not seek.done():
                    news = asyncio.create_task(client.next_state())
                    await asyncio.wait([seek, news], return_when=asyncio.FIRST_COMPLETED)
                    if news.done():
                        news.result()
            return client.state, ""
    finally:
        for each in (message, seek, news):
            each.cancel()
    remedy = f"; a node group must declare the resource accelerator_type:{accelerator}" * bool(accelerator)
    return (
        client.state,
        f"no node with {what} joined within {duration_text(limit_s)} ({option('wait')} sets that){remedy}\n",
    )
