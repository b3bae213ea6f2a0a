"""The types of the native API's arguments."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypedDict, TypeVar


class AnyArray(Protocol):
    """A NumPy array, a PyTorch tensor, or an array of any other library that speaks DLPack."""

    def __dlpack_device__(self) -> object: ...


ArrayT = TypeVar("ArrayT", bound=AnyArray)
Layout = Literal["bshd", "bhsd"]
# (b, h, p, j) -> bool, and (score, b, h, p, j) -> score. They are called on traced values.
MaskFunction = Callable[[Any, Any, Any, Any], Any]
ScoreFunction = Callable[[Any, Any, Any, Any, Any], Any]
Offsets = AnyArray | Sequence[int]
PageTable = AnyArray | Sequence[Sequence[int]] | Sequence[int]
CacheScale = float | Sequence[float] | AnyArray
Choice = int | slice | Sequence[int] | AnyArray
Window = tuple[int | None, int | None]


class ScoreOptions(TypedDict, total=False):
    """The keywords of both passes."""

    layout: Layout
    causal: bool
    window: Window | None
    q_start: int | Sequence[int] | AnyArray | None
    key_mask: AnyArray | None
    mask: AnyArray | MaskFunction | None
    bias: AnyArray | Sequence[AnyArray] | None
    scale: float | AnyArray | None
    softcap: float | None
    alibi: AnyArray | Sequence[float] | None
    sinks: AnyArray | Sequence[float] | None
    score_mod: ScoreFunction | None
    dropout: float
    seed: int | AnyArray | None
    backend: str | None


class Options(ScoreOptions, total=False):
    """The keywords that do not change the type of the result."""

    out: AnyArray | None


class CacheOptions(Options, total=False):
    """Those of a call over a cache."""

    page_table: PageTable | None
    cu_seqlens_q: Offsets | None
    k_scale: CacheScale | None
    v_scale: CacheScale | None
    new_token_mask: AnyArray | None


class WeightsOptions(Options, total=False):
    rows: Choice | None
    heads: Choice | None


class WriteOptions(TypedDict, total=False):
    layout: Layout
    k_scale: CacheScale | None
    v_scale: CacheScale | None


class Keywords(CacheOptions, WeightsOptions, total=False):
    """All that any function takes."""

    return_lse: bool
