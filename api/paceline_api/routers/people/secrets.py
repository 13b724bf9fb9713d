from typing import Annotated

from fastapi import APIRouter, Path

from paceline.spec import validate
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, TheServices
from paceline_api.forms import SecretName, SecretValue
from paceline_api.openapi import document_body
from paceline_api.views import Listing, SecretView

router = APIRouter(prefix="/secrets", tags=["secrets"])

Named = Annotated[str, Path(description="The variable that a job finds it in.", examples=["HF_TOKEN"])]


@router.get("")
def list_secrets(services: TheServices, caller: TheCaller) -> Listing[SecretView]:
    """The names of your own secrets."""
    return Listing(items=[SecretView.of(each) for each in services.secrets.all(caller.name)])


@router.put("/{name}", openapi_extra=document_body(SecretValue, {"A token": {"value": "hf_…"}}, required=True))
def set_secret(name: Named, document: Document, services: TheServices, caller: TheCaller) -> SecretView:
    """Store a secret, or replace it. Only those of your jobs that name it in `secrets` get it."""
    name, value = validate(SecretName, {"name": name}).name, validate(SecretValue, document).value
    return SecretView.of(services.secrets.put(caller.name, name, value))


@router.delete("/{name}", status_code=204)
def delete_secret(name: Named, services: TheServices, caller: TheCaller) -> None:
    """Remove a secret. An attempt that is running keeps it."""
    services.secrets.delete(caller.name, name)
