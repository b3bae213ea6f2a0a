"""Finds all that a code object can read from outside its frame."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from rapt._trace import names
from rapt._trace.value import has_rule

# These instructions act only on the stack. Any other, as of a newer Python, ends the proof. So does
# a handler of exceptions, without which a read that fails cannot have a part in an answer.
_HARMLESS = re.compile(
    "(BINARY|UNARY|INPLACE|LIST|UNPACK|MAKE|RETURN|ROT|DUP|DICT)_.*|(POP_)?JUMP.*|(PRE)?CALL.*"
    "|BUILD_(TUPLE|LIST|SLICE|MAP|CONST_KEY_MAP)|LOAD_(CONST|SMALL_INT|CLOSURE|ASSERTION_ERROR)"
    "|COMPARE_OP|CONTAINS_OP|TO_BOOL|KW_NAMES|PUSH_NULL|POP_TOP|COPY|COPY_FREE_VARS|SWAP|RESUME|NOP"
    "|GET_ITER|FOR_ITER|END_FOR|POP_ITER|GEN_START|YIELD_VALUE|NOT_TAKEN|EXTENDED_ARG"
    "|SET_FUNCTION_ATTRIBUTE|RAISE_VARARGS|RERAISE"
)
_VARIABLE = re.compile("(LOAD|STORE)_(?:FAST|DEREF|GLOBAL)")
_CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD")
_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "is_cuda", "T", "indices"}
_ATTRIBUTES |= {"get", "items", "keys", "values"}


class UnprovableError(Exception):
    """A function may depend on something that no guard can check."""


class Read(NamedTuple):
    """A variable and a chain of its attributes, such as `self.config.window`."""

    is_global: bool
    name: str
    attributes: tuple[str, ...] = ()
    callee: "Read | None" = None  # This is set if the value is the only argument of a call.


def require(condition: object) -> None:
    if not condition:
        raise UnprovableError


def is_free_attribute(name: str) -> bool:
    """Whether code may read this attribute of any value, as it does a tensor's methods."""
    return name in _ATTRIBUTES or has_rule(names.of_method(name).removesuffix("_"))


def _reads(code: CodeType, stored: set[str]) -> Iterator[Read]:
    """The reads of all variables, local ones included. Those that are assigned go to `stored`."""
    run: list[Read] = []  # These reads lie on top of the stack, whichever way control came.
    follows_constant = False
    for step in dis.get_instructions(code):
        name, argument = step.opname, step.argval
        actions = _VARIABLE.findall(name)
        is_attribute = name in ("LOAD_ATTR", "LOAD_METHOD")
        if name in _CALLS and argument == 1 and len(run) > 1 and not step.is_jump_target:
            run[-1] = run[-1]._replace(callee=run[-2])
        is_in_run = is_attribute or name in ("PRECALL", "PUSH_NULL") or actions[:1] == ["LOAD"]
        if step.is_jump_target or not is_in_run:
            yield from run
            run = []
        if is_attribute and run:
            run[-1] = run[-1]._replace(attributes=(*run[-1].attributes, argument))
        elif is_attribute:
            require(is_free_attribute(argument))
        elif actions:
            # From Python 3.13 on, one instruction may name two variables.
            variables = argument if isinstance(argument, tuple) else (argument,)
            for action, variable in zip(actions, variables, strict=True):
                if action == "LOAD":
                    run.append(Read(name == "LOAD_GLOBAL", variable))
                else:
                    require(name != "STORE_GLOBAL" and variable not in code.co_freevars)
                    stored.add(variable)
        elif isinstance(argument, CodeType):
            yield from reads_of(argument, False)
        else:
            # Guards compare numbers and tuples by value, so code must not ask for their identity.
            is_with_constant = name == "IS_OP" and follows_constant and not step.is_jump_target
            require(is_with_constant or _HARMLESS.fullmatch(name))
        follows_constant = name == "LOAD_CONST" and isinstance(argument, bool | None)


@functools.lru_cache(maxsize=1024)
def reads_of(code: CodeType, is_method: bool) -> tuple[Read, ...]:
    """The reads of globals, of closure cells and of a method's `self`, inner functions included.

    Raises:
        UnprovableError: The code may write outside its frame, or read in some other way.
    """
    stored: set[str] = set()
    reads = dict.fromkeys(_reads(code, stored))
    outer = {*code.co_freevars, *code.co_varnames[:is_method]}
    require(code.co_argcount >= is_method and stored.isdisjoint(outer))
    found = []
    for read in reads:
        callee = read.callee
        if not (read.is_global or read.name in outer):
            require(all(map(is_free_attribute, read.attributes)))
        elif callee and not (callee.is_global or callee.name in outer):
            found.append(read._replace(callee=None))
        else:
            found.append(read)
    return tuple(found)
