"""The database, the broker and the object store, as one process sees them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Self

from paceline.errors import PacelineError
from paceline.home import Home
from paceline.periodic import Periodic
from paceline.settings import Settings
from paceline_control.broker import Broker
from paceline_control.notifier import deliver
from paceline_control.releasing import release_due
from paceline_control.scheduler.rounds import Delivery, place
from paceline_control.storage import Storage
from paceline_control.store import restores
from paceline_control.store.accounts.channels import Channels
from paceline_control.store.accounts.cipher import Cipher
from paceline_control.store.accounts.projects import Projects
from paceline_control.store.accounts.secrets import Secrets
from paceline_control.store.accounts.users import Users
from paceline_control.store.accounts.worker_tokens import WorkerTokens
from paceline_control.store.contents import garbage
from paceline_control.store.contents.checkpoints import Checkpoints
from paceline_control.store.contents.datasets import Datasets
from paceline_control.store.contents.transfers import Transfers
from paceline_control.store.database import Database
from paceline_control.store.pools import Pools
from paceline_control.store.queue.chains import Chains
from paceline_control.store.queue.feed import Feed
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.queue.sweeps import Sweeps
from paceline_control.store.workers import Workers
from paceline_control.sweeps.driver import advance
from paceline_control.visits import Visits

ROUND_SECONDS = 0.25
SWEEP_SECONDS = 1.0
WORKER_CONNECTIONS = 2
"""Those that a worker keeps open. There are many workers, and each connection is a process of PostgreSQL's."""


class Services:
    """Entering it starts the background work. With `timers`, as in an API, that work needs no prompting."""

    def __init__(self, settings: Settings, *, timers: bool) -> None:
        self.settings = settings
        if not (settings.database_url and settings.storage_url):
            Home(settings.home).create(database=not settings.database_url, objects=not settings.storage_url)
        self.database = Database(settings.database) if timers else Database(settings.database, WORKER_CONNECTIONS)
        self.storage = Storage(settings.storage)
        self.broker = Broker(settings.broker_url.get_secret_value())
        self.jobs = Jobs(self.database, settings)
        self.sweeps = Sweeps(self.database, self.jobs)
        self.chains = Chains(self.database, self.jobs, self.sweeps)
        self.datasets = Datasets(self.database, self.storage, settings)
        self.checkpoints = Checkpoints(self.database)
        self.transfers = Transfers(self.database, settings.transfer_seconds)
        self.cipher = Cipher(self.database, self.storage, settings)
        self.secrets = Secrets(self.database, self.cipher)
        self.channels = Channels(self.database, self.cipher)
        self.projects = Projects(self.database)
        self.users = Users(self.database)
        self.worker_tokens = WorkerTokens(self.database)
        self.feed = Feed(self.database)
        self.workers = Workers(self.database)
        self.visits = Visits(self.database, self.users, self.broker.relay, settings)
        self.pools = Pools(self.database)
        self.scheduler = Periodic("scheduler", self._place, ROUND_SECONDS if timers else None)
        self.janitor = Periodic("janitor", self._collect, SWEEP_SECONDS if timers else None)
        self.sweeper = Periodic(
            "sweep driver", self._advance if timers else lambda: None, ROUND_SECONDS if timers else None
        )
        self.releaser = Periodic(
            "releaser", self._release if timers else lambda: None, ROUND_SECONDS if timers else None
        )
        self._renewer = Periodic("renewer", self.transfers.renew, settings.transfer_seconds / 4 if timers else None)
        # Its own thread, so that a broker that hangs does not hold up the rounds that watch the leases.
        self._courier = Periodic("courier", self._deliver, None)
        self._outgoing: deque[Delivery] = deque()
        self.after_round: list[Callable[[], None]] = []
        self._is_api = timers
        self._running = ExitStack()

    def __enter__(self) -> Self:
        self._running.callback(self.database.engine.dispose)
        for work in (self._courier, self.scheduler, self.janitor, self.sweeper, self.releaser, self._renewer):
            self._running.enter_context(work)
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def take_over(self, *, embedded: bool = False, accept_missing: bool = False) -> None:
        """After a migration: refuse an incomplete backup, end a restored one's holds, and settle the secrets' key."""
        if not accept_missing:
            in_copied_home = not self.settings.database_url and not Home(self.settings.home).has_served()
            restores.check(self.database, self.storage, in_copied_home)
        self.cipher.adopt(embedded, is_new=not restores.is_admitted(self.database))
        restores.admit(self.database)

    def check_taken_over(self) -> None:
        self.database.check_schema()
        if not restores.is_admitted(self.database):
            raise PacelineError(
                "the database was restored or moved, or its upgrade did not finish; run `paceline migrate`"
            )

    @contextmanager
    def notifying(self, address: str) -> Iterator[None]:
        """For an API at this address. A last try comes at the end, as `paceline run` ends with its job."""
        work = partial(deliver, self.channels, self.settings.public_url or address)
        with Periodic("notifier", work, SWEEP_SECONDS):
            yield
        with suppress(PacelineError):
            work()

    def keeping_a_reserve(self) -> Periodic:
        """For an API that serves, so that a cancel works on a full disk."""
        return Periodic("keeper of the database's reserve", self.database.keep_spare_pages, SWEEP_SECONDS)

    def _place(self) -> None:
        if deliveries := place(self.database, self.scheduler.wake, self._is_api):
            self._outgoing.extend(deliveries)
            self._courier.wake()
        for tell in self.after_round:
            tell()

    def _advance(self) -> None:
        if advance(self.database, self.jobs):
            self.scheduler.wake()
            self.sweeper.wake()

    def _release(self) -> None:
        if release_due(self.database, self.jobs, self.sweeps, self.scheduler.wake):
            self.sweeper.wake()
            self.releaser.wake()

    def _deliver(self) -> None:
        while self._outgoing:
            if not self.broker.deliver(*self._outgoing.popleft()):
                self._outgoing.clear()

    def _collect(self) -> None:
        while garbage.collect(self.database, self.storage):
            pass
