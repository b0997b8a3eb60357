"""Generates docs/api.md from the docstrings. With --check, it only fails if that page is out of date.

griffe reads the checkout's source without importing it, and griffe2md turns each docstring into Markdown. This script
chooses the names and their order, and adds the headings and links.
"""

import argparse
import difflib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import griffe
import griffe2md

PAGE = Path(__file__).resolve().with_name("api.md")
SOURCE = PAGE.parent.parent / "src"
INTRODUCTION = """\
<!-- Generated from the docstrings by `python docs/make_api.py`. Edit those, and not this page. -->

# API reference

Look up the parameters, results and errors of every public name. The examples assume
`import fastpart as fp, numpy as np, pyarrow as pa, pyarrow.compute as pc`.

An argument of the wrong type raises `TypeError`, and one with an invalid value raises `ValueError`. The entries list
the errors beyond those. A size is a number of bytes or a string such as `"512MB"`, in which `MB` means 2^20 bytes,
as in Spark. Wherever several column names are accepted, one name may be passed as a plain string."""

# Each section has the public names that are defined in these modules or packages, in this order.
SECTIONS = {
    "Assign keys to partitions": "partitioners.base partitioners.spark partitioners.ranges partitioners",
    "Compute hashes": "hashes",
    "Split and shuffle rows": "shuffle.splitting shuffle.shuffler shuffle",
    "Measure and fix skew": "skewness.measure skewness",
    "Write a bucketed table": "buckets.write layouts.writing layouts.folder io",
    "Read a bucketed table": "buckets.table buckets.describe",
    "Upsert and delete rows": "buckets.change.upsert buckets.change.delete buckets.change",
    "Compact and verify a table": "buckets.compaction buckets.verify buckets layouts",
    "Build a pipeline": "lineage.dataset lineage.stages lineage",
    "Coalesce partitions": "grouping.spark grouping",
    "Use pandas, Polars, DuckDB, Dask and PySpark": "plugins",
    "Set the number of threads": "_runtime",
    "Errors and warnings": "errors",
}
SECTION_OF_MODULE = {module: title for title, modules in SECTIONS.items() for module in modules.split()}

# Members of public classes that only fastpart's own modules use.
INTERNAL_MEMBERS = {
    "Partitioner": "kernel_for translate_types",
    "Shuffle": "of",
    "Stage": "node nodes output",
    "Dependency": "with_parent list_parent_pairs",
    "ShuffleDependency": "rule unsampled_spec bound_spec",
    "RefusedKeyError": "shifted",
    "AmbiguousKeyError": "finding is_key remedy",
    "Verification": "was_explained",
}
# Users read these classes' attributes, and call none of their methods.
ATTRIBUTES_ONLY = {"Layout"}

MAX_SIGNATURE_WIDTH = 100
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
TEMPLATE = griffe2md.prepare_env().get_template("docstring.md.jinja")


@dataclass(frozen=True)
class Entry:
    """A name with a heading of its own. ``name`` is how users write it, after ``fastpart.``."""

    name: str
    definition: griffe.Object

    @property
    def anchor(self) -> str:
        return make_anchor(self.name)


def make_anchor(heading: str) -> str:
    """Return the fragment by which GitHub links to a heading."""
    return "#" + re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def list_public_names(package: griffe.Module) -> Iterator[Entry]:
    # The package imports each public name for type checkers, so no code has to run to find them.
    for name, member in package.members.items():
        if member.is_alias and not member.runtime:
            yield Entry(name, member.final_target)
    for name in package["hashes"].exports:
        yield Entry(f"hashes.{name}", package["hashes"][name])
    for plugin in sorted(package["plugins"].modules.values(), key=lambda module: module.name):
        if not plugin.name.startswith("_"):
            yield Entry(f"plugins.{plugin.name}", plugin)
            for member in list_members(plugin):
                if not member.is_attribute:
                    yield Entry(f"plugins.{plugin.name}.{member.name}", member)


def list_members(owner: griffe.Object) -> list[griffe.Object]:
    """Return the public members that a class or module defines, without those that its base classes describe."""
    bases = owner.mro() if owner.is_class else []
    hidden = {
        *INTERNAL_MEMBERS.get(owner.name, "").split(),
        *(name for base in bases for name in base.members),
    }
    return [
        member
        for name, member in owner.members.items()
        if not member.is_alias and not name.startswith("_") and name not in hidden
    ]


def list_methods(entry: Entry) -> list[Entry]:
    if not entry.definition.is_class or entry.name in ATTRIBUTES_ONLY:
        return []
    methods = [member for member in list_members(entry.definition) if member.is_function]
    return [Entry(f"{entry.name}.{method.name}", method) for method in methods]


def find_module_of_section(entry: Entry) -> str:
    """Return the innermost module in `SECTIONS` that holds the entry's definition."""
    path = entry.definition.path.removeprefix("fastpart.") + "."
    modules = [module for module in SECTION_OF_MODULE if path.startswith(f"{module}.")]
    if not modules:
        sys.exit(f"{entry.definition.path} is in no section of the page; add its module to SECTIONS")
    return max(modules, key=len)


def group_by_section(entries: list[Entry]) -> dict[str, list[Entry]]:
    def sort_key(entry: Entry) -> tuple[object, ...]:
        definition = entry.definition
        rank = list(SECTION_OF_MODULE).index(find_module_of_section(entry))
        return rank, definition.module.path, definition.is_class, definition.lineno or 0

    sections: dict[str, list[Entry]] = {title: [] for title in SECTIONS}
    for entry in sorted(entries, key=sort_key):
        sections[SECTION_OF_MODULE[find_module_of_section(entry)]].append(entry)
    return sections


def parse_docstring(definition: griffe.Object) -> list[griffe.DocstringSection]:
    """Return the sections as griffe2md should show them: without annotations, most of which name private aliases."""
    text = definition.docstring.value if definition.docstring else ""
    text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", text)
    # Several names may share one description, as in "lo, hi: The ends". griffe would read "hi" as a type.
    text = re.sub(r"(?m)^    [\w*]+(, [\w*]+)+:", lambda names: names[0].replace(", ", "/"), text)
    parsed = griffe.Docstring(text).parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    )
    sections = []
    for section in parsed:
        if section.kind.value == "returns":
            section = griffe.DocstringSectionText(f"**Returns:** {section.value[0].description}")
        elif section.kind.value in ("parameters", "attributes"):
            items = [make_item(item.name, item.description) for item in section.value]
            section = griffe.DocstringSectionParameters(items, f"{section.kind.value.capitalize()}:")
        elif section.kind.value in ("raises", "warns"):
            items = [make_item(str(item.annotation), item.description) for item in section.value]
            section = griffe.DocstringSectionParameters(items, f"{section.kind.value.capitalize()}:")
        sections.append(section)
    return sections


def make_item(names: str, description: str) -> griffe.DocstringParameter:
    # Single backticks ask for a link, which only the names of errors should get.
    quote = "`" if names.endswith(("Error", "Warning")) else "``"
    label = ", ".join(f"{quote}{name.strip()}{quote}" for name in names.split("/"))
    return griffe.DocstringParameter(label, description=" ".join(description.split()))


def describe_properties(owner: griffe.Class) -> list[griffe.DocstringSection]:
    items = [
        make_item(member.name, member.docstring.value)
        for member in list_members(owner)
        if member.is_attribute and member.docstring
    ]
    if not items or owner.name in ATTRIBUTES_ONLY:
        return []
    return [griffe.DocstringSectionParameters(items, "Properties:")]


def format_signature(name: str, parameters: griffe.Parameters) -> str:
    shown: list[str] = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(text[0] == "*" for text in shown):
            shown.append("*")
        if parameter.kind is griffe.ParameterKind.var_positional:
            shown.append(f"*{parameter.name}")
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            shown.append(f"**{parameter.name}")
        else:
            shown.append(parameter.name if parameter.required else f"{parameter.name}={parameter.default}")
    signature = f"{name}({', '.join(shown)})"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        signature = "\n".join([f"{name}(", *(f"    {text}," for text in shown), ")"])
    return f"```python\n{signature}\n```"


def add_links(markdown: str, anchors: dict[str, str], entry: Entry) -> str:
    """Link each `name` in single backticks that has a heading. ``Literals`` and examples stay as they are."""

    def link(match: re.Match[str]) -> str:
        name = match["name"]
        if name is None:
            return match[0] if match["literal"] is None else f"`{match['literal']}`"
        scopes = [f"{entry.name}.", entry.name[: entry.name.rfind(".") + 1], ""]
        candidates = (scope + name.removeprefix("fastpart.") for scope in scopes)
        anchor = next((anchors[candidate] for candidate in candidates if candidate in anchors), entry.anchor)
        return match[0] if anchor == entry.anchor else f"[{match[0]}]({anchor})"

    return re.sub(r"(?s)```.*?```|``(?P<literal>.+?)``|`(?P<name>[^`]+)`", link, markdown)


def render_entry(entry: Entry, heading: str, anchors: dict[str, str]) -> str:
    definition, sections = entry.definition, parse_docstring(entry.definition)
    parts = []
    # Users construct only the classes whose docstrings have an "Args" section.
    if definition.is_function or any(section.title == "Parameters:" for section in sections):
        parts.append(format_signature(entry.name, definition.parameters))
    if definition.is_class:
        bases = [str(base) for base in definition.bases]
        bases = [base for base in bases if base in anchors or definition.module.name == "errors"]
        if bases:
            parts.append(f"Inherits from {' and '.join(f'`{base}`' for base in bases)}.")
        sections += describe_properties(definition)
    parts.append(TEMPLATE.render(config=griffe2md.default_config, docstring_sections=sections).strip())
    methods = list_methods(entry)
    if len(methods) > 1:
        parts.append("**Methods:** " + ", ".join(f"`{method.definition.name}`" for method in methods))
    body = add_links("\n\n".join(parts), anchors, entry)
    return "\n\n".join(
        [f"{heading} `{entry.name}`", body, *(render_entry(method, "####", anchors) for method in methods)]
    )


def render_page() -> str:
    package = griffe.load("fastpart", search_paths=[SOURCE], allow_inspection=False, try_relative_path=False)
    entries = list(list_public_names(package))
    anchors = {each.name: each.anchor for entry in entries for each in [entry, *list_methods(entry)]}
    sections = group_by_section(entries)
    contents = ["| Task | Names |", "|---|---|"]
    body = []
    for title, members in sections.items():
        links = ", ".join(f"[`{entry.name}`]({entry.anchor})" for entry in members)
        contents.append(f"| [{title}]({make_anchor(title)}) | {links} |")
        body += [f"## {title}", *(render_entry(entry, "###", anchors) for entry in members)]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if the page would change"
    )
    is_check = parser.parse_args().check
    page = render_page()
    if not is_check:
        PAGE.write_text(page, encoding="utf-8", newline="\n")
    elif (stored := PAGE.read_text(encoding="utf-8")) != page:
        sys.stdout.writelines(
            difflib.unified_diff(stored.splitlines(True), page.splitlines(True), "stored", "generated")
        )
        sys.exit("docs/api.md is out of date; run `python docs/make_api.py`")


if __name__ == "__main__":
    main()
