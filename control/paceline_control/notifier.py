"""Sends notifications through Apprise, which is imported only when there is one."""

import logging
import re
from typing import Any

from paceline.errors import PacelineError
from paceline.spec import SpecError
from paceline.states import State
from paceline_control.store.accounts.channels import SENDING_SECONDS, Channels

log = logging.getLogger(__name__)

_TONES = {State.SUCCEEDED: "success", State.FAILED: "failure"}
_VERBATIM = {"JSON", "XML", "Form", "E-Mail"}
"""Apprise's names for the services that take plain text as it is."""
_MENTION_OR_LINK = re.compile(r"(?<=[<@])|(?<=\])(?=\()")

# Its warnings may quote a URL, and so go to the administrator and not to the log.
logging.getLogger("apprise").propagate = False


def parse_url(url: str) -> Any:
    import apprise

    if not (service := apprise.Apprise.instantiate(url)):
        webhook = " For a plain webhook, write json:// or jsons:// in place of http:// or https://."
        raise SpecError({"url": f"is not a URL that Apprise knows.{webhook if url.startswith('http') else ''}"})
    return service


def send(url: str, title: str, body: str, tone: str = "info", link: str = "") -> str | None:
    """Returns what went wrong, if anything did."""
    import apprise

    service = parse_url(url)
    if service.service_name not in _VERBATIM:  # in a chat, a job called @everyone or <!channel> would wake them all
        title, body = (_MENTION_OR_LINK.sub("\u200b", each) for each in (title, body))
    complaints = ["The service did not take the message."]
    delivered = apprise.Apprise(service).notify(
        f"{body}\n{link}".strip(),
        title,
        tone,
        apprise.NotifyFormat.TEXT,
        timeout=SENDING_SECONDS - 5,
        log_callback=lambda entry, _: complaints.append(entry.message),
        log_level=logging.WARNING,
    )
    return None if delivered else complaints[-1][:500]


def deliver(channels: Channels, address: str) -> None:
    """Try each notification that is due. `address` is the dashboard's."""
    while taken := channels.take():
        link = f"{address.rstrip('/')}/#/{taken.subject.partition('-')[0]}s/{taken.subject}"
        try:
            error = send(channels.url(taken.channel), taken.title, taken.body, _TONES.get(taken.state, "info"), link)
        except PacelineError as failure:
            error = str(failure)
        if error:
            log.warning("Could not notify the channel %a. `paceline channels` says why.", taken.channel)
        channels.settle(taken, error)
