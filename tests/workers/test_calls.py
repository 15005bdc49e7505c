"""Grouped calls, over a transport that delays and reorders them as Ray may."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from farm.workers.executors.calls import CallServer
from farm.workers.executors.cluster.exchange import Exchange
from farm.workers.executors.worker import WorkerDiedError


class Node:
    def invert(self, number, seconds):
        time.sleep(seconds)
        return 1 / number


def connected(serve, threads):
    def remote(calls):
        return SimpleNamespace(future=lambda: threads.submit(serve, calls))

    return Exchange(SimpleNamespace(exchange=SimpleNamespace(remote=remote)), threads)


@pytest.mark.parametrize("seed", range(3))
def test_each_call_gets_its_own_reply_and_none_waits_for_a_slower_one(seed):
    generator, server, exchanges = random.Random(seed), CallServer(Node()), []

    def serve(calls):
        exchanges.append(calls)
        time.sleep(generator.random() / 300)
        return server.exchange(calls)

    with ThreadPoolExecutor(300) as threads:
        exchange, replies = connected(serve, threads), []
        slow = exchange.call("invert", 1, 1.5)
        for number in range(200):
            replies.append(exchange.call("invert", number, generator.random() / 50))
            time.sleep(0.002 * (generator.random() < 0.1))
        assert [each.result(10) for each in replies[1:]] == [1 / number for number in range(1, 200)]
        assert ("division by zero" in str(replies[0].exception(10)), slow.done()) == (True, False)
        assert (slow.result(10), len(exchanges) < 200) == (1, True)


def test_a_lost_exchange_fails_the_calls_that_wait():
    with ThreadPoolExecutor(4) as threads:
        exchange = connected(lambda calls: 1 / 0, threads)
        replies = [exchange.call("invert", 1, 0) for _ in range(5)]
        assert {type(each.exception(10)) for each in replies} == {WorkerDiedError}
