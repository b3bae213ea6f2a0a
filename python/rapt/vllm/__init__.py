"""Rapt as an attention back end of vLLM, which an engine chooses with attention_backend="RAPT".

Importing this module imports no vLLM.
"""

import logging

__all__ = ["register"]

# vLLM's interface for back ends changes with most releases, so others are not guessed at.
_RELEASE = (0, 36)


def register() -> None:
    """Add the name RAPT to vLLM's attention back ends. An engine that does not ask is unchanged.

    vLLM calls this in each of its processes, as a plugin. Calling it again does nothing.
    """
    import vllm

    if tuple(vllm.__version_tuple__[:2]) != _RELEASE:
        # An error here would stop every engine, even those that never ask for Rapt.
        logging.getLogger("vllm.rapt").info(
            "The attention backend RAPT is not offered: it needs vLLM %d.%d, and this is %s.",
            *_RELEASE,
            vllm.__version__,
        )
        return

    from rapt.vllm import _choice

    _choice.offer()
