"""Writes api.md from the public names' signatures and docstrings: python docs/write_api.py"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser

import fastload
from fastload.settings import Settings
from fastload.training.advanced_method import AdvancedMethod

PAGE = Path(__file__).with_name("api.md")
_OPENING = """# API reference

`python docs/write_api.py` makes this page from the docstrings. All names are in the package `fastload`.
A command's keywords are its flags, and a recipe's `**settings` are in [Recipes](recipes.md#settings).
A wrong value in any call raises `FastloadError`."""
# Each section has its names, in the order in which one meets them.
SECTIONS = {
    "Commands": (
        "convert inspect bench train doctor evaluate compare predict embed similar show select export load_model"
    ),
    "Loading": "Loader Batch Beton Mixture RankAwareSampler ffcv_order",
    "Recipes": "MultiCrop Supervised CenterCrop Views View Recipe",
    "Operations": "ops",
    "Your own training": "Method launch FastloadError",
}
# The other members of these classes are internal.
_MEMBERS = {
    "Loader": "set_epoch state_dict load_state_dict stats close classes beton sampler rank world_size",
    "Beton": "classes pixels source fingerprint",
    "RankAwareSampler": "set_epoch padding",
    "Recipe": "views",
    # methods.md describes the usual members.
    "Method": """recipes size_multiple describe initial_value weighted_loss summarise warnings evaluation_view baselines
        choose_settings regions stand_in smaller_models""",
}


def _in_one_line(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")


def _call(function: Callable[..., Any]) -> str:
    """Gives the parameters and their defaults, without the types."""
    if function is fastload.Views:  # pydantic gives the class another signature once it has been used.
        function = fastload.Views.__init__
    if function in (fastload.MultiCrop, fastload.Supervised):
        return "(**settings)"  # recipes.md has them in a table, with their defaults.
    if inspect.isclass(function) and issubclass(function, Settings):
        fields = function.model_fields.items()
        return f"(*, {', '.join(key if each.is_required() else f'{key}={each.default!r}' for key, each in fields)})"
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def _arguments(name: str, meanings: dict[str, str], described: dict[tuple[str, str], str]) -> Iterator[str]:
    """`described` has the name under which each argument and its meaning first stood, so that none is repeated."""
    assert all(meanings.values()), f"Describe every argument of {name} in its docstring: {meanings}"
    rows, earlier = [], defaultdict(list)
    for key, text in meanings.items():
        if (first := described.setdefault((key, text), name)) == name:
            rows.append(f"| `{key}` | {_in_one_line(text[0].upper() + text[1:])} |")
        else:
            earlier[first].append(f"`{key}`")
    rows += [f"| {', '.join(keys)} | As for [{first}](#{first.lower()}) |" for first, keys in earlier.items()]
    if rows:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _entry(name: str, described: dict[tuple[str, str], str]) -> Iterator[str]:
    member = getattr(fastload, name)
    parsed = docstring_parser.parse(inspect.getdoc(member), docstring_parser.DocstringStyle.GOOGLE)
    yield f"### {name}"
    if name not in ("Batch", "FastloadError", "Method"):
        yield f"`{name}{_call(member)}`"
    yield parsed.description.strip()
    yield from _arguments(name, {each.arg_name: each.description for each in parsed.params}, described)
    if name == "Method":
        yield "[Your own method](methods.md#what-to-write) has the usual members. A method may also override these:"
    if name in _MEMBERS:
        owner = AdvancedMethod if name == "Method" else member  # A Method may override all of that one's members.
        yield _table("Member", {key: getattr(owner, key) for key in _MEMBERS[name].split()})


def _table(heading: str, members: dict[str, Any]) -> str:
    rows = (
        f"| `{name}{re.sub(r'[*], (?=[)])', '', _call(member)) if callable(member) else ''}` | "
        f"{_in_one_line(inspect.getdoc(member))} |"
        for name, member in members.items()
    )
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def page() -> str:
    paragraphs, described = [_OPENING], {}
    for title, names in SECTIONS.items():
        paragraphs.append(f"## {title}")
        if names == "ops":
            paragraphs.append(_table("`ops.`", {name: getattr(fastload.ops, name) for name in fastload.ops.__all__}))
        else:
            paragraphs += [paragraph for name in names.split() for paragraph in _entry(name, described)]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
