"""Which keys each query sees in one forward pass, as keywords of `rapt.attention`."""

import copy
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

import rapt
from rapt._trace import trace_mask
from rapt._typing import MaskFunction

Options = dict[str, Any]
Rule = Callable[[Any, Any, Any], Any]  # (b, p, j) -> bool


class Pattern:
    """Transformers' description of a mask, translated once for all the layers that share it.

    `function` and `padding` are over absolute positions. The first query is at `q_offset` and the
    first key at `kv_offset`.
    """

    def __init__(
        self,
        function: MaskFunction,
        padding: torch.Tensor | None,
        *,
        sizes: tuple[int, int, int],
        q_offset: int | torch.Tensor,
        kv_offset: int,
        window_hint: int | None,
        dtype: torch.dtype,
        device: torch.device | str,
        use_vmap: bool,
    ) -> None:
        # The host reads no tensor of a graph, and none of a GPU, which it would have to wait for.
        self._is_on_gpu = torch.device(device).type == "cuda"
        self._may_read = not (self._is_on_gpu or torch.compiler.is_compiling())
        # A static cache hands over its own counter, and advances it before the layers run.
        if isinstance(q_offset, torch.Tensor):
            q_offset = int(q_offset) if self._may_read else q_offset.clone()
        elif (
            function is masking_utils.causal_mask_function
            and sizes[1] == 1
            and q_offset + 1 == kv_offset + sizes[2]
        ):
            # A step over a dynamic cache sees every key, and a call with no options costs least.
            function = masking_utils.bidirectional_mask_function
        self.sizes = sizes  # The batch, the queries and the keys.
        self._function = function
        self._padding = padding
        self._q_offset = q_offset
        self._kv_offset = kv_offset
        self._dtype = dtype
        self._device = device
        self._use_vmap = use_vmap
        self._window_hint = window_hint
        self._dense: torch.Tensor | None = None
        self._source: tuple[Pattern, slice] | None = None  # Whose rows these are.
        self._casts: tuple[torch.dtype, ...] = ()
        self._last_split: list[tuple[torch.Tensor, Options]] = []  # Its copies share this list.
        self._options = self._translate(window_hint)

    def options(self, batch: int, queries: int, keys: int) -> Options | None:
        """The keywords that stand for this mask in a call of the given sizes.

        None when they may not: the numbers were handed out and could have been edited in place,
        or the mask has to be broadcast to other sizes.
        """
        fits = self.sizes == (batch, queries, keys) or not self._options
        return self._options if fits and not self._is_built() else None

    def rows(self, start: int, stop: int) -> "Pattern":
        """The pattern of some queries. Its array is a view of this one's, so they share edits."""
        batch, _, keys = self.sizes
        part = Pattern(
            self._function,
            self._padding,
            sizes=(batch, stop - start, keys),
            q_offset=self._q_offset + start,
            kv_offset=self._kv_offset,
            window_hint=self._window_hint,
            dtype=self._dtype,
            device=self._device,
            use_vmap=self._use_vmap,
        )
        part._source, part._casts = (self, slice(start, stop)), self._casts
        return part

    def copy_as(self, dtype: torch.dtype) -> "Pattern | None":
        """The same translation with an array of its own, or None if this one may be edited."""
        if self._is_built():
            return None
        twin = copy.copy(self)
        twin._source, twin._casts = None, (*self._casts, dtype)
        return twin

    def split_options(self, offsets: torch.Tensor, find_sequences: Callable[[], Rule]) -> Options:
        """The keywords that also keep apart the sequences which start at `offsets`."""
        if self._last_split and self._last_split[0][0] is offsets:
            return self._last_split[0][1]
        options = self._traced(find_sequences())
        if "key_mask" in self._options:
            options["key_mask"] = self._options["key_mask"]
        # A compiled checkpoint may not change an object that was made outside it.
        if not torch.compiler.is_compiling():
            self._last_split[:] = [(offsets, options)]
        return options

    def dense(self) -> torch.Tensor:
        """The one additive array that the model and the layers share from now on."""
        if self._source is not None:
            whole, rows = self._source
            return whole.dense()[:, :, rows]
        if self._dense is None:
            self._dense = self.additive()
        return self._dense

    def additive(self) -> torch.Tensor:
        """The (batch, 1, queries, keys) array of eager attention."""
        mask: torch.Tensor = masking_utils.eager_mask(
            **self._description(), attention_mask=self._padding, dtype=self._dtype
        )
        # The lowest number of one type is not that of another, so the casts are repeated.
        for dtype in self._casts:
            mask = mask.to(dtype)
        return mask

    def _is_built(self) -> bool:
        return self._dense is not None if self._source is None else self._source[0]._is_built()

    def _description(self) -> dict[str, Any]:
        batch, queries, keys = self.sizes
        return {
            "batch_size": batch,
            "q_length": queries,
            "kv_length": keys,
            "q_offset": self._q_offset,
            "kv_offset": self._kv_offset,
            "mask_function": self._function,
            "device": self._device,
            "use_vmap": self._use_vmap,
        }

    def _translate(self, window_hint: int | None) -> Options:
        options = _band(self._function, window_hint)
        if options is None:
            # One row is no larger than the padding, and quicker to compute than to analyse.
            options = self._evaluated() if self.sizes[1] == 1 else self._traced_if_possible()
        elif options:
            options["q_start"] = self._q_offset - self._kv_offset
        if self._padding is not None and self._padding_matters(self._padding, options):
            start, keys = self._kv_offset, self.sizes[2]
            # A static cache has more slots than the padding has columns; this hides the rest.
            padding: Any = masking_utils.prepare_padding_mask(self._padding, keys, start)
            options["key_mask"] = padding[:, start : start + keys]
        return options

    def _padding_matters(self, padding: torch.Tensor, options: Options) -> bool:
        if not self._may_read or torch.compiler.is_compiling():
            return True
        _, queries, keys = self.sizes
        start, end = self._kv_offset, self._kv_offset + keys
        if "causal" in options:
            end = min(end, int(self._q_offset) + queries)
        columns = padding.shape[1]
        if columns < end:
            return True
        return not (padding if start == 0 and columns == end else padding[:, start:end]).all()

    def _evaluated(self) -> Options:
        return {"mask": masking_utils.sdpa_mask(**self._description(), allow_is_causal_skip=False)}

    def _traced_if_possible(self) -> Options:
        try:
            return self._traced()
        except (rapt.UnsupportedError, rapt.ArgumentError, rapt.ArgumentTypeError) as error:
            warnings.warn(
                f"The model's mask is built as an array of shape {self.sizes}, since {error}",
                RuntimeWarning,
                stacklevel=2,
            )
            return self._evaluated()

    def _traced(self, also: Rule | None = None) -> Options:
        function, q_offset, kv_offset = self._function, self._q_offset, self._kv_offset
        if self._is_on_gpu:
            q_offset, kv_offset = self._as_table(q_offset), self._as_table(kv_offset)

        def visible(b: Any, h: Any, p: Any, j: Any) -> Any:
            # Transformers asks about the first head, and gives the answer to all.
            answer = function(b, h.new_zeros(()), p + q_offset, j + kv_offset)
            return answer if also is None else answer & also(b, p, j)

        if self._is_on_gpu:
            return {"mask": trace_mask(visible, device=torch.device(self._device)), "q_start": 0}
        batch, queries, keys = self.sizes
        return {"mask": rapt.block_mask(visible, queries, keys, batch=batch), "q_start": 0}

    def _as_table(self, offset: Any) -> Any:
        """A GPU's kernels are compiled for a function's constants, but not for its tables."""
        if isinstance(offset, torch.Tensor):
            return offset
        return torch.full((), offset, dtype=torch.int64, device=self._device)


def _band(function: MaskFunction, size: int | None) -> Options | None:
    """The keywords that mean the same as `function`, or None if it is no plain band."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    # A closure that is made in compiled code has no cells to look at.
    if size is None or size < 1 or torch.compiler.is_dynamo_compiling():
        return None
    # A causal window's size counts the query's own key; a bidirectional one's is a distance.
    if _same_closure(function, masking_utils.sliding_window_causal_mask_function(size)):
        return {"causal": True, "window": (size - 1, 0)}
    if _same_closure(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return {"window": (size, size)}
    return None


def _same_closure(given: object, known: object) -> bool:
    """Whether two functions run the same code over the same captured functions and integers."""
    if isinstance(given, FunctionType) and isinstance(known, FunctionType):
        return given.__code__ is known.__code__ and _same_closure(
            _captures(given), _captures(known)
        )
    if isinstance(given, tuple) and isinstance(known, tuple):
        return len(given) == len(known) and all(map(_same_closure, given, known))
    return isinstance(given, int) and given == known


def _captures(function: FunctionType) -> tuple[object, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
