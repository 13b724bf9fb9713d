"""Settings, read from PACELINE_* environment variables."""

from pathlib import Path

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from paceline.errors import PacelineError

MEMORY_BROKER = "memory://"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PACELINE_", env_ignore_empty=True, validate_default=True)

    url: str | None = None
    token: SecretStr | None = None
    home: Path = Path("~/.paceline")
    # These two may hold passwords.
    database_url: SecretStr | None = None
    broker_url: SecretStr = SecretStr(MEMORY_BROKER)
    storage_url: str | None = None
    lease_seconds: float = Field(15, ge=2, le=3600)
    stall_seconds: float = Field(600, ge=1, le=7 * 86_400)
    max_queued_jobs: int = Field(20_000, ge=1)
    max_upload_bytes: ByteSize = ByteSize(100 << 30)
    cache_bytes: ByteSize = ByteSize(50 << 30)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @classmethod
    def load(cls, home: Path | None = None) -> "Settings":
        try:
            return cls(home=home) if home else cls()
        except ValidationError as error:
            lines = [f"PACELINE_{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors()]
            raise PacelineError("\n".join(lines)) from None

    @property
    def database(self) -> str:
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.home}/paceline.db"

    @property
    def storage(self) -> str:
        return self.storage_url or (self.home / "objects").as_uri()
