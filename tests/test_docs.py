"""The manual's links, and the config keys that it names."""

import re
import shlex

import pytest

import maxtrn
import public
import reference
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []


# The page on migrating names other tools' keys too.
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "migrating.md"], ids=lambda page: page.name)
def test_every_key_that_is_named_exists(page):
    config = maxtrn.default_config()
    named = re.findall(rf"[` ']({'|'.join(config)})\.([a-z_0-9]+)[`=]", page.read_text())
    # Files, and members of a model.
    others = {"train.log", "train.jsonl", "model.logits", "model.reference", "model.abstract"}
    assert {f"{section}.{key}" for section, key in named if key not in config[section]} <= others


def test_the_python_reference_is_what_the_docstrings_say():
    assert (ROOT / "docs" / "reference.md").read_text() == reference.render() + "\n", "Run `make docs`."


def test_every_public_class_function_and_method_has_a_docstring():
    bare = []
    for name, value, members in public.names():
        methods = {f"{name}.{key}": getattr(value, key, None) for key in members if not key.startswith("_")}
        bare += [key for key, one in {name: value, **methods}.items() if callable(one) and not reference.docstring(one)]
    assert bare == []


def test_no_example_trains_in_the_folder_of_another():
    """So the manual's commands run in any order, and after `make train`. Only a longer run may share a folder."""
    first_commands = {"runs/base": ["configs/base.py"]}
    clashes = []
    for page in PAGES:
        blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
        for line in re.findall(r"(?:maxtrn|--) train (configs/.*)", blocks):
            recipe, *overrides = (word for word in shlex.split(line, comments=True) if not word.startswith("--"))
            named = [word.removeprefix("run.dir=") for word in overrides if word.startswith("run.dir=")]
            folder = named[0] if named else maxtrn.load_config(recipe).run.dir
            command = [recipe, *(word for word in overrides if not word.startswith("train.steps="))]
            if first_commands.setdefault(folder, command) != command or (
                folder == "runs/base" and page.stem != "tutorial"
            ):
                clashes.append(f"{page.name}, in {folder}: {line}")
    assert not clashes, "\n".join(clashes)
