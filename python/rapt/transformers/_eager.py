"""Finds the settings that a layer's eager attention reads, since only those count.

A model hands every layer whatever keywords it was given, and a layer may carry flags that are meant
for other kernels or are simply stale. No list of names can tell these from the ones that matter,
but the code of the eager function can.
"""

import dis
import functools
import inspect
import sys
from types import CodeType, FunctionType
from typing import Any

import torch

import rapt

# The keywords with their defaults, the layer's attributes, and whether any keyword may be read.
_Reads = tuple[tuple[tuple[str, Any], ...], tuple[str, ...], bool]

# What the attention function applies. The sizes of the tensors imply the last two attributes.
_COMMON = ("is_causal", "position_bias", "s_aux", "scaling", "sliding_window", "softcap")
_KEYWORDS = (*_COMMON, "cu_seq_lens_k", "cu_seq_lens_q", "dropout", "output_attentions")
_ATTRIBUTES = (*_COMMON, "sinks", "training", "head_dim", "num_key_value_groups")

_LEADING_PARAMETERS = 5  # The layer, the query, the key, the value and the mask.


def settings_of(
    module: torch.nn.Module, eager: object, given: dict[str, Any], has_mask: bool
) -> dict[str, Any]:
    """What eager attention reads of the layer's attributes and of the `given` keywords.

    Raises:
        rapt.UnsupportedError: One of them is set, and Rapt does not apply it.
    """
    if isinstance(eager, functools.partial):
        given, eager = eager.keywords | given, eager.func
    reads = _reads_of_layer(type(module), eager)
    if reads is None:
        # With no definition to follow, the call means what it does to the fused implementations.
        found = {name: given.get(name) for name in _KEYWORDS}
        if has_mask:
            return found | {"is_causal": None, "sliding_window": None}
        return found | {"is_causal": is_causal(module, given)}
    keywords, attributes, reads_any = reads
    settings = {}
    for name in attributes:
        value = settings[name] = getattr(module, name, None)
        if name not in _ATTRIBUTES and value is not None and value is not False:
            raise refusal(module, f"its attribute {name}")
    if reads_any:
        keywords = (*[(name, None) for name in given], *keywords)
    for name, default in keywords:
        value = given.get(name, default)
        if value is None:
            continue
        if name in _KEYWORDS:
            settings[name] = value
        elif not _is_default(value, default):
            raise refusal(module, f"the keyword {name}")
    return settings


def is_causal(module: torch.nn.Module, given: dict[str, Any]) -> bool:
    """The flag that stands for a mask in the fused implementations."""
    causal = given.get("is_causal")
    return bool(getattr(module, "is_causal", False) if causal is None else causal)


def refusal(module: torch.nn.Module, setting: str) -> rapt.UnsupportedError:
    return rapt.UnsupportedError(
        f"The eager attention of {type(module).__name__} reads {setting}, but Rapt does not apply "
        'it, and ignoring it could change the result. Use attn_implementation="eager".'
    )


def _is_default(value: object, default: object) -> bool:
    if default is None:
        return value is False
    return value is default or (isinstance(value, (int, float, str)) and value == default)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reads_of_layer(layer_class: type, eager: object) -> _Reads | None:
    if eager is None:
        # A layer that indexes the interface keeps its eager function under the customary name.
        for base in layer_class.__mro__:
            source = sys.modules.get(base.__module__)
            eager = eager or getattr(source, "eager_attention_forward", None)
    # PyTorch's decorators, such as compile, use the keywords only to hand them on.
    while hasattr(eager, "__wrapped__") and _is_pytorchs(eager):
        eager = eager.__wrapped__
    return _reads_of(eager) if isinstance(eager, FunctionType) else None


def _is_pytorchs(function: object) -> bool:
    """`functools.wraps` copies `__module__`, so that does not say who wrote a wrapper."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")


@functools.lru_cache(maxsize=256)
def _reads_of(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> _Reads:
    """Bytecode is read in place of source, which a function from a notebook may not have."""
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    leading = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    leading = leading[:_LEADING_PARAMETERS]
    steps = _steps_of(function.__code__)
    loaded = {value for kind, value in steps if kind == "variable"}
    keywords = {
        x.name: None if x.default is x.empty else x.default
        for x in parameters
        if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
        and x.name in loaded
        and x.name not in leading
    }
    layer = leading[0] if leading else None
    rest = next((x.name for x in parameters if x.kind is x.VAR_KEYWORD), None)
    attributes, is_handed_on, reads_any = set(), False, False
    for index, step in enumerate(steps):
        before, after = steps[index - 1], steps[index + 1 : index + 3]
        if layer is not None and step == ("variable", layer):
            # The string is the second argument of getattr or hasattr.
            if after[0][0] in ("attribute", "string"):
                attributes.add(after[0][1])
        elif rest is not None and step == ("variable", rest):
            if after[0][0] == "DICT_MERGE":
                is_handed_on = True
            elif (name := _key_of(before, after)) is not None:
                keywords.setdefault(name, None)
            else:
                reads_any = True
    helpers = [x for x in _functions_named_by(function) if x not in (function, *callers)]
    takers = [x for x in helpers if is_handed_on and x.__code__.co_flags & inspect.CO_VARKEYWORDS]
    reads_any = reads_any or (is_handed_on and not takers)
    for helper in helpers:
        if helper in takers or helper.__code__.co_varnames[:1] == (layer,):
            more_keywords, more_attributes, may_read_any = _reads_of(helper, (function, *callers))
            attributes.update(more_attributes)
            if helper in takers:
                keywords = dict(more_keywords) | keywords
                reads_any = reads_any or may_read_any
    return tuple(keywords.items()), tuple(sorted(attributes)), reads_any


def _steps_of(code: CodeType) -> list[tuple[str, Any]]:
    """The instructions, nested functions' too, in terms that every version of Python shares."""
    steps: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if "LOAD_FAST" in name or name == "LOAD_DEREF":
            # From Python 3.13 on, one instruction may load two variables, or store and then load.
            variables = value if isinstance(value, tuple) else (value,)
            steps += [("variable", x) for x in variables[name.startswith("STORE") :]]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(("attribute", value))
        elif name == "LOAD_CONST" and isinstance(value, str):
            steps.append(("string", value))
        elif name != "EXTENDED_ARG":
            steps.append((name, None))
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return steps + [step for inner in nested for step in _steps_of(inner)]


def _key_of(before: tuple[str, Any], after: list[tuple[str, Any]]) -> str | None:
    """The name in `kwargs["name"]`, `kwargs.get("name")` or `"name" in kwargs`."""
    if after[0][0] == "CONTAINS_OP":
        kind, name = before
    else:
        kind, name = after[1 if after[0] in (("attribute", "get"), ("attribute", "pop")) else 0]
    return name if kind == "string" else None


def _functions_named_by(function: FunctionType) -> list[FunctionType]:
    reach = inspect.getclosurevars(function)
    values = [*reach.nonlocals.values(), *reach.globals.values()]
    for module in [x for x in values if inspect.ismodule(x)]:
        values += [vars(module).get(name) for name in function.__code__.co_names]
    return [x for x in values if isinstance(x, FunctionType)]
