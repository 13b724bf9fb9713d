"""What the database remembers of things outside it, in order to notice when they change."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline_control.store.database import upsert
from paceline_control.store.models import Fingerprint


def recorded(session: Session, name: str) -> str | None:
    return session.scalar(select(Fingerprint.value).where(Fingerprint.name == name))


def record(session: Session, name: str, value: str) -> None:
    upsert(session, Fingerprint, {"name": name, "value": value}, {"value": value})
