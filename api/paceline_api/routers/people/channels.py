from fastapi import APIRouter

from paceline.errors import ConflictError, PacelineError
from paceline.spec import validate
from paceline_api.access import ADMIN_ONLY, TheCaller
from paceline_api.dependencies import Document, TheServices
from paceline_api.forms import ChannelUrl, NewChannel, PlainName
from paceline_api.openapi import document_body
from paceline_api.views import ChannelView, Listing
from paceline_control import notifier
from paceline_control.services import Services
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.models import Channel

router = APIRouter(prefix="/channels", tags=["channels"])

_HOOK = {"url": "jsons://hooks.example.org/paceline"}
_NEW = document_body(NewChannel, {"A webhook": {"name": "runs"} | _HOOK}, required=True)
_URL = document_body(ChannelUrl, {"A webhook": _HOOK}, required=True)


def _in_full(services: Services, channel: Channel, waiting: dict[str, int]) -> ChannelView:
    view = ChannelView(name=channel.name, url=None, error=channel.error, waiting=waiting.get(channel.name, 0))
    try:
        view.url = notifier.parse_url(services.channels.url(channel.name)).url(privacy=True).partition("?")[0]
    except PacelineError as error:
        view.error = str(error)
    return view


@router.get("", response_model_exclude_unset=True)
def list_channels(services: TheServices, caller: TheCaller) -> Listing[ChannelView]:
    """The channels that a spec may name in `notify`. Only the administrator sees more than their names."""
    channels, waiting = services.channels.all(), services.channels.waiting()
    shown = (
        _in_full(services, each, waiting) if caller.name == ADMIN else ChannelView(name=each.name) for each in channels
    )
    return Listing(items=list(shown), next=None)


@router.post("", status_code=201, dependencies=ADMIN_ONLY, openapi_extra=_NEW)
def create_channel(document: Document, services: TheServices) -> ChannelView:
    """Make a channel. A name that is taken is refused."""
    new = validate(NewChannel, document)
    notifier.parse_url(new.url)
    return _in_full(services, services.channels.put(new.name, new.url, replace=False), {})


@router.put("/{channel}", dependencies=ADMIN_ONLY, openapi_extra=_URL)
def set_channel(channel: str, document: Document, services: TheServices) -> ChannelView:
    """Make a channel, or give it another Apprise URL."""
    name, url = validate(PlainName, {"name": channel}).name, validate(ChannelUrl, document).url
    notifier.parse_url(url)
    return _in_full(services, services.channels.put(name, url), services.channels.waiting())


@router.post("/{channel}/test", status_code=204, dependencies=ADMIN_ONLY)
def try_channel(channel: str, services: TheServices) -> None:
    """Send a message to the channel now."""
    if error := notifier.send(
        services.channels.url(channel), "Paceline", f'This is a test of the channel "{channel}".'
    ):
        raise ConflictError(f"the message was not delivered: {error}")


@router.delete("/{channel}", status_code=204, dependencies=ADMIN_ONLY)
def delete_channel(channel: str, services: TheServices) -> None:
    """Remove a channel, and what waits to go to it."""
    services.channels.delete(channel)
