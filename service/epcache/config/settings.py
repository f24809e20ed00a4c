"""Settings: flags win over `EPCACHE_*` variables, which win over the TOML file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, SecretStr, StringConstraints, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from ep_context.compile.messages import Precision
from epcache.config.hooks import BaseUrl, Event, Hook, Namespace, SecretRef, secrets_of
from epcache_base.memory import total_memory
from epcache_base.problems import Problem, invalid
from epcache_base.sandbox.policy import Access, Mode, require_absolute
from epcache_client.local.toml_file import beside, read_toml
from epcache_client.protocol.spec import Bytes, StrictModel

NAME_PATTERN = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
_CGROUPS = Path("/sys/fs/cgroup")


def _option_text(value: str | int) -> str:
    return str(int(value) if isinstance(value, bool) else value)


class PluginTarget(StrictModel):
    provider: str
    library: str | None = None
    package: str | None = None
    device: Literal["cpu", "gpu", "npu"] | None = None
    options: dict[str, Annotated[str | int, AfterValidator(_option_text)]] = {}
    allowed_options: list[str] = []
    precision: Precision = "f32"
    static_shapes: bool = False
    runs_on: Literal["hardware", "emulator", "nothing"] = "hardware"

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.library is None) == (self.package is None):
            raise ValueError("give either library or package")
        return self


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "epcache")


def _most_of_memory() -> ByteSize:
    return ByteSize(memory_limit() * 3 // 4)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EPCACHE_", env_ignore_empty=True, extra="forbid")

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    open: bool = False
    allowed_hosts: list[str] = []
    data_dir: Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())] = Field(
        default_factory=_user_cache
    )
    log_format: Literal["json", "text"] | None = None

    database_url: SecretStr | None = None
    store_url: str | None = None
    instance_credentials: bool = False
    redirect_downloads: bool = False
    public_store_endpoint: BaseUrl | None = None
    namespace: Namespace = "default"
    retry_timeout: float = Field(60, ge=0)
    max_store_size: Bytes | None = None
    namespace_quotas: dict[Namespace, Bytes] = {}
    max_age_days: float | None = Field(None, gt=0, allow_inf_nan=False)
    keep_failed_hours: float = Field(0, ge=0, allow_inf_nan=False)
    keep_reports_days: float = Field(30, gt=0, allow_inf_nan=False)
    max_reports: int = Field(2_000_000, ge=1)

    jobs: int = Field(2, ge=0, le=256)
    worker_memory: Bytes = Field(default_factory=_most_of_memory)
    worker_targets: list[str] = ["*"]
    worker_wait: float = Field(3600, ge=0, allow_inf_nan=False)
    shutdown_timeout: float = Field(25, ge=0, allow_inf_nan=False)

    agent_timeout: float = Field(60, ge=1, allow_inf_nan=False)
    agent_wait: float = Field(3600, ge=0, allow_inf_nan=False)

    max_upload_size: Bytes = ByteSize(32 << 30)
    max_upload_files: int = Field(10_000, ge=1)
    max_graph_size: Bytes = ByteSize(256 << 20)
    max_tensor_size: Bytes = ByteSize(16 << 30)
    max_queued_jobs: int = Field(1000, ge=1)
    max_requests_per_minute: int = Field(60_000, ge=1)
    connection_timeout: float = Field(60, gt=0, allow_inf_nan=False)
    compile_timeout: float = Field(3600, gt=0)
    proof_timeout: float = Field(600, gt=0, allow_inf_nan=False)
    repair_timeout: float = Field(1200, gt=0, allow_inf_nan=False)
    compile_memory: Bytes = Field(default_factory=_most_of_memory)

    aliases: dict[Name, Name] = {}
    targets: dict[Name, PluginTarget] = {}
    openvino_route: Literal["auto", "native", "provider"] = "auto"
    emulator: list[str] = []
    pass_environment: list[str] = []
    sandbox: Mode = "auto"
    sandbox_paths: dict[Annotated[Path, AfterValidator(require_absolute)], Access] = {}

    hooks: dict[Name, Hook] = {}
    public_url: BaseUrl | None = None

    _file: Path | None = None

    @property
    def file(self) -> Path | None:
        """The TOML file that was read."""
        return self._file

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.database_url and not self.store_url:
            raise ValueError("processes that share a database_url must share a store_url too")
        if self.redirect_downloads and not self.store_url:
            raise ValueError("redirect_downloads needs a store_url")
        return self

    def callbacks_of(self, namespace: str, event: Event = "job.ended") -> list[str]:
        """Return the names of the hooks to call on an event in `namespace`."""
        callbacks = {
            name: hook for name, hook in self.hooks.items() if hook.kind == "callback" and event in hook.events
        }
        return [name for name, hook in callbacks.items() if (hook.namespace or self.namespace) == namespace]


def load_settings(config: Path | None, **flags: Any) -> Settings:
    """Return the settings from `flags` that are not None, the environment and `config`. Raises `invalid_settings`."""
    from_file = read_toml(config, "invalid_settings") if config else {}
    try:
        variables = EnvSettingsSource(Settings)()
        # Kubernetes sets this in every pod beside a Service that is named epcache.
        if variables.get("port", "").startswith("tcp://"):
            del variables["port"]
        overrides = variables | {name: value for name, value in flags.items() if value is not None}
        if config and isinstance(from_file.get("data_dir"), str):
            if not from_file["data_dir"].strip():
                raise Problem("invalid_settings", f"In {config}, data_dir is empty. Give a folder, or leave it out.")
            from_file["data_dir"] = beside(config, from_file["data_dir"])
        settings = Settings.model_validate(from_file | overrides)
    except ValidationError as error:
        raise invalid(error.errors(), "configuration", "invalid_settings") from None
    except SettingsError as error:
        raise Problem("invalid_settings", f"Lists and tables in EPCACHE_* variables are JSON: {error}.") from None
    settings._file = config
    for target in settings.targets.values():
        if config and target.library:
            target.library = str(beside(config, target.library))
    for secret in (each for hook in settings.hooks.values() for each in secrets_of(hook)):
        if config and isinstance(secret, SecretRef) and secret.file:
            secret.file = beside(config, secret.file)
    return settings


def memory_limit(membership: Path = Path("/proc/self/cgroup"), cgroups: Path = _CGROUPS) -> int:
    """Return the machine's memory, or the lowest limit of this process's cgroup and those above it."""
    limits = [total_memory()]
    with contextlib.suppress(OSError):  # a system without cgroups
        for file in _limit_files(membership.read_text(), cgroups):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or "max"
                limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(membership: str, cgroups: Path) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # of version 1, or 2
        # A container may be told the host's path for its group, and see that group as the root.
        group = PurePosixPath(path.lstrip("/"))
        yield from (cgroups / controllers / each / name for each in (group, *group.parents))
