from fastapi import APIRouter, Response

from paceline.spec import validate
from paceline_api.access import ADMIN_ONLY, TheCaller
from paceline_api.dependencies import Document, Paged, TheServices
from paceline_api.forms import NewUser, UserChanges
from paceline_api.openapi import document_body
from paceline_api.views import Listing, TokenView, UserView
from paceline_control.services import Services
from paceline_control.store.models import User
from paceline_control.store.pages import Page

router = APIRouter(tags=["users"])

_NEW = document_body(NewUser, {"A user": {"name": "ada", "limits": {"devices": 2}}}, required=True)
_CHANGES = document_body(
    UserChanges,
    {"Disable": {"disabled": True}, "Set one limit and lift another": {"limits": {"priority": 0, "devices": None}}},
    required=True,
)


def _view(services: Services, user: User) -> UserView:
    return UserView.using(user, services.users.usage(user))


def _with_token(services: Services, response: Response, user: User, token: str) -> TokenView:
    response.headers["Cache-Control"] = "no-store"
    return TokenView.using(user, services.users.usage(user), token=token)


@router.get("/me")
def get_me(services: TheServices, caller: TheCaller) -> UserView:
    """The user whose token this is: its limits, and what it uses now."""
    return _view(services, services.users.get(caller.name))


@router.post("/users", status_code=201, dependencies=ADMIN_ONLY, openapi_extra=_NEW)
def create_user(document: Document, services: TheServices, response: Response) -> TokenView:
    """Make a user. Only the hash of its token is kept."""
    new = validate(NewUser, document)
    return _with_token(services, response, *services.users.create(new.name, new.limits.model_dump()))


@router.get("/users", dependencies=ADMIN_ONLY)
def list_users(services: TheServices, window: Paged) -> Listing[UserView]:
    """Users, oldest first, with what each uses now."""
    page = services.users.page(window)
    return UserView.listing(Page([_view(services, user) for user in page.items], page.next))


@router.get("/users/{user}", dependencies=ADMIN_ONLY)
def get_user(user: str, services: TheServices) -> UserView:
    """One user, by name."""
    return _view(services, services.users.get(user))


@router.patch("/users/{user}", dependencies=ADMIN_ONLY, openapi_extra=_CHANGES)
def change_user(user: str, document: Document, services: TheServices) -> UserView:
    """Disable or enable a user, or change its limits."""
    changes = validate(UserChanges, document)
    changed = services.users.change(user, changes.disabled, changes.limits.model_dump(exclude_unset=True))
    services.scheduler.wake()
    return _view(services, changed)


@router.post("/users/{user}/token", dependencies=ADMIN_ONLY)
def replace_token(user: str, services: TheServices, response: Response) -> TokenView:
    """Give a user a new token. The old one stops working at once."""
    return _with_token(services, response, *services.users.replace_token(user))
