"""The class that implements each kind of registry."""

from epcache.config.hooks import RegistryHook
from epcache.hooks.generic import GenericRegistry
from epcache.hooks.mlflow import MLflowRegistry
from epcache.hooks.oci import OciRegistry
from epcache.hooks.registry import Registry

_KINDS: dict[str, type[Registry]] = {"generic": GenericRegistry, "mlflow": MLflowRegistry, "oci": OciRegistry}


def registry_class(hook: RegistryHook) -> type[Registry]:
    """Return the class for the hook's kind. huggingface_hub is imported only if a hook needs it."""
    if hook.kind == "huggingface":
        from epcache.hooks.huggingface import HubRegistry

        return HubRegistry
    return _KINDS[hook.kind]
