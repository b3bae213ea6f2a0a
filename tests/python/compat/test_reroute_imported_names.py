"""What real libraries import from flash-attn and xFormers is there under `install`."""

from pathlib import Path

from rapt.compat import install

_, *LINES = Path(__file__).with_name("imported_names.txt").read_text("utf-8").splitlines()


def test_every_name_resolves():
    assert LINES
    failures = []
    with install(sdpa=False, flex=False):
        for library, version, module, *names in map(str.split, LINES):
            try:
                exec(f"from {module} import {', '.join(names)}", {})
            except ImportError as error:
                failures.append(f"{library} {version}: {error}")
    assert failures == []
