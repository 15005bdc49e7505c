"""Who gets a sweep's trials."""

from farm.search.allocation import FIRST_SHARE, TaskStatistics


def spend(curves, costs_s, time_s):
    prospects = [TaskStatistics() for _ in curves]
    while sum(each.spent_s for each in prospects) < time_s:
        at = max(range(len(curves)), key=lambda at: prospects[at].priority(time_s / len(curves)))
        prospects[at].learn(curves[at](prospects[at].trials))
        prospects[at].spent_s += costs_s[at]
        prospects[at].ended += 1
    return [each.spent_s for each in prospects]


def test_the_rest_goes_where_gains_are_still_coming():
    flat, gaining, failing = spend([lambda _: 1.0, lambda n: 0.99**n, lambda _: None], [1, 1, 1], 300)
    assert gaining > 1.5 * flat > 3 * failing


def test_a_costly_task_with_nothing_to_gain_still_gets_its_first_share():
    assert spend([lambda _: 1.0, lambda n: 0.99**n], [10, 0.1], 400)[0] >= FIRST_SHARE * 200
