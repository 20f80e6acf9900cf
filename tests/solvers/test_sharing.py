import threading

import pytest

import fastla
from fastla._solvers.sharing import side_by_side


@pytest.mark.parametrize(
    "threads, shares", [(1, [1, 1]), (2, [2]), (2, [1, 1, 1, 1, 2]), (4, [2, 2]), (4, [1, 1, 1, 1, 2, 2])]
)
def test_results_come_in_order_and_a_short_last_round_takes_the_spare_threads(threads, shares):
    with fastla.num_threads(threads):
        found = list(side_by_side(lambda job: (job, fastla.get_num_threads()), range(len(shares))))
    assert found == list(enumerate(shares))


def test_an_error_stops_the_running_jobs():
    stop, waits = threading.Event(), []

    def job(number):
        if number == 0:
            raise ValueError("first")
        waits.append(stop.wait(300))

    with fastla.num_threads(2), pytest.raises(ValueError, match="first"):
        list(side_by_side(job, range(4), stop))
    assert stop.is_set()
    assert all(waits)
