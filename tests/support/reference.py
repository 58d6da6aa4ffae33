"""Prints `docs/reference.md` from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
import textwrap

import public

HEADER = """\
# Python reference

Every public Python name, with its docstring. These keep working from one release to the next, and any name that is
not here may change. [Python and Jupyter](python.md) shows them in use. `make docs` writes this page."""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?:    .*)?(?:\n|\Z))+)", re.MULTILINE)


def docstring(value):
    """Its own, and not one that it inherits from a library or that `dataclass` makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def _section(found):
    """A section of a docstring in Google's style, as Markdown."""
    title, body = found[1], textwrap.dedent(found[2]).strip("\n")
    if title.startswith("Example"):
        return f"```python\n{body}\n```\n\n"
    if title in ("Returns", "Yields"):
        return f"**{title}** {body}\n\n"
    items = re.sub(r"^([\w*][\w*, .]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
    return f"**{title.replace('Args', 'Arguments')}**\n\n{items}\n\n"


def _prose(value):
    return _SECTION.sub(_section, docstring(value)).strip()


def _arguments(function, skipped=0):
    """Its signature without types. A default that is not a plain value is shown as `...`."""
    shown = []
    for one in list(inspect.signature(function).parameters.values())[skipped:]:
        is_plain = one.default is one.empty or isinstance(one.default, str | int | float | tuple | None)
        shown.append(one.replace(annotation=one.empty, default=one.default if is_plain else ...))
    return str(inspect.Signature(shown)).replace("=Ellipsis", "=...")


def _class(name, cls, members):
    arguments = _arguments(cls.__new__ if issubclass(cls, tuple) else cls.__init__, 1) if "__init__" in members else ""
    yield f"### What `{name}` returns" if name.endswith("()") else f"### `{name}`"
    if arguments:
        yield f"`{name}{arguments}`"
    yield _prose(cls)
    if inspect.isfunction(cls.__init__) and cls.__init__.__module__.startswith("maxtrn"):
        yield _prose(cls.__init__)
    found = {key: inspect.getattr_static(cls, key, None) for key in members if key != "__init__"}
    methods = [key for key, member in found.items() if inspect.isfunction(member) or isinstance(member, classmethod)]
    properties = [key for key, member in found.items() if isinstance(member, property) and docstring(member)]
    unexplained = [key for key in found if key not in methods + properties and f"    {key}:" not in docstring(cls)]
    if unexplained:
        yield f"It has {', '.join(f'`{key}`' for key in unexplained)}."
    for key in properties:
        yield f"**`{key}`** {_prose(found[key])}"
    for key in methods:
        method = getattr(cls, key)
        yield f"**`{key}{_arguments(method, inspect.isfunction(found[key]))}`**"
        yield _prose(method)


def render():
    parts, values = [HEADER], {name: (value, members) for name, value, members in public.names()}
    for module, entries in public.PUBLIC.items():
        parts.append(f"## `{module}`")
        constants = []
        for name in entries:
            value, members = values[f"{module}.{name}"]
            if inspect.isclass(value):
                parts += _class(name, value, members)
            elif callable(value):
                parts += [f"### `{name}`", f"`{name}{_arguments(value)}`", _prose(value)]
            else:
                constants.append(f"`{name}`")
        if constants:
            parts += ["### Constants", f"{', '.join(constants)}."]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(render())
