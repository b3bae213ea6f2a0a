"""Checks that the shared library exports what the public headers declare, and nothing else."""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

NAME = r"operator(?:\(\)|\[\]| \w+|[^\w\s(]+)|~?\w+"
# Formatted code has only what is at namespace scope in its first column.
DECLARED_FUNCTION = re.compile(rf"^\w[^(\n]* ({NAME})\((?:[^;{{]|\{{\}})*\)(?: noexcept)?;", re.M)
DEFINED_CLASS = re.compile(
    r"^(?:class|struct) (?:\[\[\w+\]\] )?(\w+)[^;{]*\{(.*?)^\};", re.M | re.S
)
TYPE_DATA = re.compile(r"(?:typeinfo|typeinfo name|vtable) for rapt::(\w+)")
FUNCTION_OR_MEMBER = re.compile(rf"rapt::(?:expr::)?(?:(\w+)(?:<.*?>)?::)?({NAME})(?:[(<\[].*)?")


def exported(library: Path) -> set[str]:
    command = ["nm", "--dynamic", "--defined-only", "--demangle", str(library)]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {line.split(maxsplit=2)[2] for line in lines}


def faults(symbols: set[str], headers: str) -> Iterator[str]:
    code = re.sub(r"//.*", "", headers)
    classes: dict[str, str] = dict(DEFINED_CLASS.findall(code))
    declared: Counter[str] = Counter(DECLARED_FUNCTION.findall(code))

    functions: Counter[str] = Counter()
    for symbol in sorted(symbols):
        if data := TYPE_DATA.fullmatch(symbol):
            is_public = data[1] in classes
        elif not (name := FUNCTION_OR_MEMBER.fullmatch(symbol)):
            is_public = False
        elif owner := name[1]:
            # Constructors, destructors and assignment need no declaration.
            implicit = name[2] in (owner, f"~{owner}", "operator=")
            is_public = owner in classes and (implicit or name[2] in classes[owner])
        else:
            functions[name[2]] += 1
            is_public = name[2] in declared
        if not is_public:
            yield f"exported, but not public: {symbol}"

    for function, count in declared.items():
        if functions[function] != count:
            yield f"{function} has {count} declarations, but {functions[function]} exports"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("headers", type=Path, help="the folder of the public headers")
    arguments = parser.parse_args()

    symbols = exported(arguments.library)
    headers = "".join(path.read_text("utf-8") for path in arguments.headers.glob("*.hpp"))
    print(f"{arguments.library.name} exports {len(symbols)} symbols")
    if found := list(faults(symbols, headers)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
