"""How an engine chooses Rapt. The choice lives in that engine's configuration and nowhere else."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from rapt._errors import BackendError

NAME = "RAPT"
_CLASS = "rapt.vllm._backend.RaptBackend"


def offer() -> Any:
    """Returns Rapt's member of vLLM's enumeration, which the first call adds."""
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, _CLASS)
        # A spawned process unpickles its engine's configuration before it loads any plugin.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (offer, ())
        # The CPU's platform would neither honour the name nor check capabilities. Registering
        # over its CPU_ATTN instead would change every engine in the process.
        current_platform.get_attn_backend_cls = functools.partial(
            _select, current_platform.get_attn_backend_cls
        )
    return AttentionBackendEnum[NAME]


def _select(usual: Callable[..., str], selected_backend: Any, *others: Any, **named: Any) -> str:
    """Any other choice reaches the platform with its arguments as they were given."""
    select = _accept if selected_backend is AttentionBackendEnum[NAME] else usual
    return select(selected_backend, *others, **named)


def _accept(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
    if current_platform.is_cpu() or current_platform.is_cuda():
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=current_platform.get_device_capability(),
            **attn_selector_config._asdict(),
        )
    else:
        reasons = [f"the platform {current_platform.device_name} is neither a CPU nor CUDA"]
    if reasons:
        reason = f"{'; '.join(reasons)}.\n  The layer has {attn_selector_config}"
        raise refusal(get_current_vllm_config(), reason)
    return _CLASS


def setting(config: VllmConfig) -> str:
    """Where the user asked for Rapt."""
    attention, member = config.attention_config, AttentionBackendEnum[NAME]
    settings = [
        f'attention_config.backend_per_kind["{kind}"]'
        for kind, backend in attention.backend_per_kind.items()
        if backend is member
    ]
    if attention.backend is member:
        settings.insert(0, f'attention_backend="{NAME}" (--attention-backend {NAME})')
    if config.speculative_config and config.speculative_config.attention_backend is member:
        settings.append("speculative_config.attention_backend")
    return " and ".join(settings) or "the model's own code"


def refusal(config: VllmConfig, reason: str) -> BackendError:
    return BackendError(f"Rapt was chosen by {setting(config)}, but cannot run: {reason}")
