import threading
import time

import psutil

from paceline.errors import OutageError
from paceline_worker import lifetime
from paceline_worker.lifetime import Lifetime


def test_a_worker_retires_by_the_age_of_its_process_however_busy_it_is():
    age, stop = time.time() - psutil.Process().create_time(), threading.Event()
    with Lifetime(retire_seconds=age).watched(lambda: 0, lambda: False, stop):
        assert stop.wait(age / 2)


def test_an_idle_worker_stays_until_the_service_lets_it_go(monkeypatch):
    monkeypatch.setattr(lifetime, "LOOK_SECONDS", 0.01)
    answers, stop = [False, OutageError("down"), False, True], threading.Event()

    def may_leave():
        if isinstance(answer := answers.pop(0) if answers else True, Exception):
            raise answer
        return answer

    with Lifetime(idle_seconds=1).watched(lambda: 1, may_leave, stop):
        assert stop.wait(60)
        assert not answers


def test_an_idle_worker_leaves_unasked_once_the_service_has_long_been_out_of_reach(monkeypatch):
    monkeypatch.setattr(lifetime, "UNHEARD_SECONDS", 0)

    def may_leave():
        raise OutageError("down")

    with Lifetime(idle_seconds=1).watched(lambda: 1, may_leave, stop := threading.Event()):
        assert stop.wait(60)
