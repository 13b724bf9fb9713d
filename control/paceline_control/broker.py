"""Celery, which tells a worker at once that it has been given an attempt.

The database is the truth. A message may be lost or arrive twice, and no job is the worse for it.
"""

import logging
import os
import threading
from collections.abc import Callable
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu.exceptions import KombuError
from redis import RedisError

from paceline.errors import PacelineError
from paceline.settings import MEMORY_BROKER
from paceline_control.relay import MemoryRelay, RedisRelay, Relay

log = logging.getLogger(__name__)

TASK = "paceline.run_attempt"
MESSAGE_SECONDS = 5.0
CONSUMER_SECONDS = 3.0


def queue_of(worker_id: str) -> str:
    return f"paceline.worker.{worker_id}"


def _verifying(url: str) -> str:
    """A rediss:// URL with the checks that kombu leaves out unless it is asked for them."""
    if (parts := urlsplit(url)).scheme != "rediss":
        return url
    given = dict(parse_qsl(parts.query))
    # kombu takes a word that it does not know to mean "none".
    wanted = given.pop("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if wanted not in ("required", "optional", "none"):
        raise PacelineError("in PACELINE_BROKER_URL, ssl_cert_reqs must be required, optional or none")
    checks = {"ssl_cert_reqs": wanted, "ssl_check_hostname": str(wanted != "none")}
    return parts._replace(query=urlencode(checks | given)).geturl()


class Broker:
    def __init__(self, url: str) -> None:
        # Celery reads these whenever it connects, and prefers them to its arguments. They are for another program.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        url = ";".join(map(_verifying, url.split(";")))  # Celery fails over from one to the next
        in_memory = url.startswith(MEMORY_BROKER)
        url = f"{MEMORY_BROKER}localhost" if in_memory else url  # kombu warns of a URL with no host
        self.relay: Relay = MemoryRelay() if in_memory else RedisRelay(url.partition(";")[0])
        self.app = Celery("paceline", broker=url, set_as_current=False, fixups=[])
        self.app.conf.update(
            accept_content=["json"],
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_connection_timeout=1,
            broker_transport_options={
                "max_retries": 0,
                "polling_interval": 0.02 if in_memory else 1,
                "socket_connect_timeout": 1,
                "socket_timeout": 2,
            },
            task_ignore_result=True,
            task_publish_retry_policy={"max_retries": 1, "interval_start": 0, "interval_max": 0},
            worker_cancel_long_running_tasks_on_connection_loss=False,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            worker_prefetch_multiplier=0,
        )

    def deliver(self, worker_id: str, job_id: str, attempt: int) -> bool:
        """Send an attempt to a worker's own queue, and say whether the broker took it."""
        try:
            self.app.send_task(TASK, (job_id, attempt), queue=queue_of(worker_id), expires=MESSAGE_SECONDS)
        except (KombuError, RedisError, OSError) as error:
            log.warning("The broker is not answering; workers will find their jobs in the database: %s", error)
            return False
        return True

    def consume(self, worker_id: str, take: Callable[[str, int], None]) -> None:
        """From now on, call `take` with each attempt that is sent to this worker. It must return at once."""
        from celery.worker import WorkController

        @self.app.task(name=TASK, shared=False)
        def run_attempt(job_id: str, attempt: int) -> None:
            take(job_id, attempt)

        ready = threading.Event()
        controller = WorkController(
            app=self.app,
            hostname=worker_id,
            pool_cls="solo",
            queues=[queue_of(worker_id)],
            ready_callback=lambda _: ready.set(),
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )

        def consume() -> None:
            self.app.set_current()  # Celery looks a task up in its thread's current app
            controller.start()

        threading.Thread(target=consume, name="celery", daemon=True).start()
        ready.wait(CONSUMER_SECONDS)

    def check(self) -> None:
        with self.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
