"""The channels that the administrator has set, and the notifications that wait to go to them."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, LimitError, NotFoundError, unknown
from paceline_control.store.accounts.cipher import Cipher
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import Channel, Event, Job, Notification
from paceline_control.store.queue.lifecycle import add_event, find_job

MAX_CHANNELS = 500
SENDING_SECONDS = 30.0
"""If the API that took a notification has not reported back by now, another sends it."""
RETRY_SECONDS = (1.0, 300.0)
"""A notification waits a quarter as long again as it has waited so far, within these bounds."""
GIVE_UP_SECONDS = 3 * 86_400


class Channels:
    def __init__(self, database: Database, cipher: Cipher) -> None:
        self._database = database
        self._cipher = cipher

    def put(self, name: str, url: str, replace: bool = True) -> Channel:
        """What waits for the channel is tried again at once."""
        ciphertext = self._cipher.encrypt(url, Channel(name=name))
        with self._database.write() as session:
            one_at_a_time(session, "channels")
            names = session.scalars(select(Channel.name)).all()
            if not replace and (taken := next((each for each in names if each.lower() == name.lower()), None)):
                raise ConflictError(f'there is already a channel "{taken}"')
            if len({name, *names}) > MAX_CHANNELS:
                raise LimitError(f"there may be {MAX_CHANNELS} channels; delete one")
            session.execute(update(Notification).where(Notification.channel == name).values(due_at=now(session)))
            return session.merge(Channel(name=name, ciphertext=ciphertext, error=None, updated_at=now(session)))

    def all(self) -> Sequence[Channel]:
        with self._database.read() as session:
            return session.scalars(select(Channel).order_by(Channel.name)).all()

    def waiting(self) -> dict[str, int]:
        with self._database.read() as session:
            counts = select(Notification.channel, func.count()).group_by(Notification.channel)
            return dict(session.execute(counts).all())

    def url(self, name: str) -> str:
        with self._database.read() as session:
            channel = _find(session, name)
        try:
            return self._cipher.decrypt(channel)
        except NotFoundError as error:
            self._warn_waiting(name, f"Its notification waits, as {error}.")
            raise

    def _warn_waiting(self, name: str, message: str) -> None:
        """Tell each job that waits for the channel, once."""
        told = exists().where(Event.job_id == Job.id, Event.message == message)
        waiting = select(Job.id).where(Job.id.in_(select(Notification.subject).where(Notification.channel == name)))
        with self._database.read() as session:
            job_ids = session.scalars(waiting.where(~told)).all()
        for job_id in job_ids:
            with suppress(NotFoundError), self._database.write() as session:
                add_event(session, find_job(session, job_id, lock=True), "warning", message)

    def delete(self, name: str) -> None:
        with self._database.write() as session:
            session.delete(_find(session, name))

    def take(self) -> Notification | None:
        """The notification that has been due the longest. No other API takes it meanwhile."""
        due = Notification.due_at <= self._database.clock
        while True:
            with self._database.read() as session:
                query = select(Notification).where(due).order_by(Notification.due_at, Notification.number)
                if not (found := session.scalar(query.limit(1))):
                    return None
            with self._database.write() as session:
                taking = update(Notification).where(Notification.number == found.number, due)
                if session.scalar(taking.values(due_at=now(session) + SENDING_SECONDS).returning(Notification.number)):
                    return found

    def settle(self, taken: Notification, error: str | None) -> None:
        """Record a try. A failure puts off all that wait for the channel, so that it holds up no other channel."""
        with self._database.write() as session:
            channel, age = session.get(Channel, taken.channel), now(session) - taken.created_at
            over = not error or not channel or age > GIVE_UP_SECONDS
            if over:
                _tell_job(session, taken, bool(error))
                session.execute(delete(Notification).where(Notification.number == taken.number))
            if channel and (error or channel.error):
                channel.error = error
            if not over:
                later = now(session) + min(max(age / 4, RETRY_SECONDS[0]), RETRY_SECONDS[1])
                same = (Notification.number == taken.number) | (Notification.due_at < later)
                session.execute(
                    update(Notification).where(Notification.channel == taken.channel, same).values(due_at=later)
                )


def _tell_job(session: Session, notification: Notification, failed: bool) -> None:
    with suppress(NotFoundError):  # a sweep has no events, and a job may have been deleted
        job, channel = find_job(session, notification.subject, lock=True), f'the channel "{notification.channel}"'
        if failed:
            add_event(session, job, "warning", f"Gave up on telling {channel}. The administrator can see why.")
        else:
            add_event(session, job, "notified", f"Told {channel}.")


def _find(session: Session, name: str) -> Channel:
    if not (channel := session.get(Channel, name)):
        raise NotFoundError(unknown("channel", name, session.scalars(select(Channel.name))))
    return channel
