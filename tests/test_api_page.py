"""docs/api.md lists every public name, with the signature that the code has."""

import dataclasses
import inspect
import re
from pathlib import Path

import rankwise as rw
from rankwise import plot, sklearn

PAGE = Path(__file__).parent.parent / "docs/api.md"
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in [("", rw), ("plot.", plot), ("", sklearn)]
    for name in module.__all__
}


def members():
    for name, owner in PUBLIC.items():
        for key in vars(owner) if inspect.isclass(owner) else ():
            if not key.startswith("_") and not key.endswith("_request"):  # scikit-learn adds those
                yield f"{name}.{key}", getattr(owner, key)


def spelt(name, value):
    """A call as its signature without types. Results are not constructed by users."""
    if not callable(value) or dataclasses.is_dataclass(value):
        return name
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(kept)}"


def listed():
    """The code in each row's first cell. A field belongs to the name that opens the cell."""
    for cell in re.findall(r"^\| (`.*?) \|", PAGE.read_text("utf-8"), re.MULTILINE):
        names = re.findall("`(.*?)`", cell)
        yield from (names[0] + name if name[0] == "." else name for name in names)


def test_the_page_matches_the_code():
    calls = {spelt(name, value) for name, value in [*PUBLIC.items(), *members()]}
    fields = {
        f"{name}.{field.name}"
        for name, owner in PUBLIC.items()
        if dataclasses.is_dataclass(owner)
        for field in dataclasses.fields(owner)
        if not field.name.startswith("_")
    }
    assert set(listed()) == calls | fields


def test_every_name_has_help():
    described = [(n, v) for n, v in members() if callable(v) or isinstance(v, property)]
    assert [name for name, value in [*PUBLIC.items(), *described] if not value.__doc__] == []
