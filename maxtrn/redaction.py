"""Recognises secrets, and hides them in text and settings before those are shown or stored.

One rule serves settings, variables, arguments and logs. A secret is known by the name that it goes under, by its place
in a URL, by its form, or by being the value of a secret variable. No such rule finds them all, so every string of
`data.options` is hidden besides: those open private data, and nothing that is stored needs them.
"""

import ast
import enum
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "***"  # What is shown in place of a secret.
SOURCE_OPTIONS = "data.options"
SHORTEST_KEY = 16  # A variable's value that is shorter is a stand-in for a real key, and may be an ordinary word.
_SHORTEST_HIDDEN = 8  # Hiding a shorter value wherever it occurs would garble a log, and so give the value away.

# These three are matched against a name's words, in lower case and joined by underscores.
_NAMES_NO_SECRET = re.compile(r"_(file|path|dir|name|env(_key)?|type|len|length|size)$|(^|_)per_")
_NAMES_A_SECRET = re.compile(
    r"secret(?!ar)|passw(or)?d|passphrase|credential|authori[sz]ation|connection_string"
    r"|(api|access|account|private|priv|client|license|subscription|ssh|aws|wandb)_?key"
    r"|(hf|hub|auth|access|session|api|refresh|bearer|sas|security|github|git)_?token"
    r"|(^|_)(auth|bearer|cookies?|creds|jwt|pat|pw|sas)$|_pwd$|^(pass|token)$"
)
_MAY_NAME_A_SECRET = re.compile(r"(^|_)(token|key|key_id|pass|pwd|sig|signature)$")  # As do `eos_token` and `sort_key`.
_ORDINARY_VALUE = re.compile(
    r".{0,7}|[<\[].*[>\]]\s*"  # A tokenizer's token.
    r"|[A-Z]?[a-z]{1,14}([_. -]?[A-Z][a-z]{1,14}|[_. -][a-z]{1,14})*+(_\d{1,2})?",  # Words, such as a column's name.
    re.DOTALL,
)
# A weight, a column or a path, which is also called a key: a word or a date, and then more words or small numbers.
_LOOKUP_KEY = re.compile(
    r"(?:[A-Za-z][a-z]{0,14}\d{0,4}|\d{4}-\d\d(?=-\d\d))"
    r"(?:[_./-]++(?:[A-Za-z][a-z]{0,14}(?:[A-Z][a-z]{1,14})*+\d{0,5}|\d{1,8}[a-z]?|\*++)(?![^_./-]))++[./]?"
)
# A folder that is named in Hive's style, as in `data/key=2024-01-05/`.
_PARTITION = re.compile(r"(?<=/)(?:\w+_)?(?:key|token)=(?P<value>[^/\s\"',]*)")
_NO_VALUE = ("", "0", "1", "true", "false", "yes", "no", "none", "null", HIDDEN)  # As a switch has.

# The forms in which well-known services issue their keys, and in which HTTP sends one.
_KEY_FORMS = re.compile(
    r"(?<![\w/-])(?:hf_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|(?:gh[pousr]_|github_pat_|glpat-|wandb_v1_)[\w-]{20,}"
    r"|sk-[\w-]{32,}|xox[abp]-[\w-]{20,}|AIza[\w-]{35}|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)"
    r"|(?<=\b[Bb]earer )(?![a-z]{1,15}\b(?![-=]))[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\-]*?(?:-----END [A-Z ]*PRIVATE KEY-----|(?![\w\s+/=:,\\-]))"
)
# The `USER:PASSWORD@` of a URL. An AWS secret key may contain a slash, so only a port number rules a match out.
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]*:(?![0-9]+/)\S*@")
# The `TOKEN@` of a URL. In the schemes that are left out, what comes before an @ is a name.
_URL_TOKEN = re.compile(r"(?<=://)(?<!ssh://)(?<!sftp://)(?<!hf://)(?<!docker://)(?<!abfss://)[^/\s:@?#\"']+@")
_SIGNED_QUERY = re.compile(
    r"(://[^\s?]+\?)[^\s/]*(signature|credential|token|key|sig|passw(?:or)?d|pwd|secret|auth)=\S*", re.IGNORECASE
)
# Up to 4,000 characters, ending at white space where there is any.
_PIECE = re.compile(r".{1,4000}(?:\s|\Z)|.{4000}", re.DOTALL)

# What comes before the value in `NAME=VALUE`, `"NAME": VALUE`, Megatron's `NAME .... VALUE`, or `--NAME VALUE`.
_PRINTED_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<name>[\w.-]{2,200}+)\\?["']?(?: ?= ?|:[ \t]*| \.+ )"""
    r"""|(?P<flag>--[\w.-]{2,200}+)(?:["'],)? +(?!-))"""
)
_PRINTED_VALUE = re.compile(
    r"""\\?"(?P<double>[^"\n]*?)\\?"|'(?P<single>[^'\n]*)'"""
    r"""|["']?(?P<bare>(?:(?i:bearer|basic|token|digest|apikey) +)?[^\s"',]*[^\s"',)}\]])"""
)
# A reference to a variable, the start of a collection, a word of a sentence, or a mark that a parser did not expect.
_NOT_A_PRINTED_SECRET = re.compile(r"\$[{(]?\w.*|\$\(.*|<\w+>|[{\[].*|[a-z]{1,7}[.;:)]?|\W{1,3}")
# A subscript or a call in a traceback's source line, as in `key: list[str]` or `token = os.environ["NAME"]`.
_CODE = re.compile(r"""[A-Za-z][a-z_.]{2,80}+[\[(](?:["']|[A-Za-z_.,=|\[( ]{0,200}+[\])](?!\w))""")
_PASSED_TESTS = re.compile(r"\d{1,3}(?![^\s,;|)}])|\d+\W{1,4}(?i:fail)")
_MEASUREMENT = re.compile(r"-?(\d{1,15}+|\d+\.\d*+)(e[-+]?\d+)?(ms|s)?(?![\w+/=.-])")

# A curl command with its continuation lines, and the login in it. Other programs' `-u` takes no password.
_CURL = re.compile(r"\bcurl\b(?:\\\r?\n|.)*+")
_CURL_LOGIN = re.compile(
    r"""(?<![\w-])(?P<flag>--(?:proxy-)?user(?:["'],)?[ =]+|-[fgiIkLNsSv]*[uU](?:["'],)? *)(?P<quote>\\?["'])?"""
    r"""(?![^\s:]{0,200}:["']?\$[{(A-Za-z_])"""  # The password is left to a variable.
    r"""(?(quote)[^\n:"']{0,200}:.{0,1000}?(?=(?P=quote)|$)|[^\s:]{0,200}:(?:"[^"\n]*"|'[^'\n]*'|\S*))""",
    re.MULTILINE,
)

_remembered: set[str] = set()
_source_strings: set[str] = set()  # Those of `data.options`. They are hidden in messages, and need not be secrets.


class Secret(str):
    """The value of an environment variable that is never shown, whatever the variable is called."""


class _Name(enum.Enum):
    """What a name says of its value."""

    ORDINARY = enum.auto()
    DOUBTFUL = enum.auto()  # The value decides.
    SECRET = enum.auto()


@functools.lru_cache(maxsize=4096)
def _classify(name: str) -> _Name:
    """Judges the last part of a dotted name, however its words are joined: `api_key`, `apiKey` or `X-Api-Key`."""
    name = name.rpartition(".")[2]
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if _NAMES_NO_SECRET.search(words) or name == "PWD":
        return _Name.ORDINARY
    if _NAMES_A_SECRET.search(words):
        return _Name.SECRET
    if _MAY_NAME_A_SECRET.search(words):
        # No variable holds a tokenizer's token. KEY alone is how our own messages write an override.
        return _Name.SECRET if name.isupper() and name != "KEY" else _Name.DOUBTFUL
    return _Name.ORDINARY


def is_secret_name(name: str) -> bool:
    """Returns whether `name` alone shows that its value is a secret."""
    return _classify(name) is _Name.SECRET


def _is_secret_by_name(name: str, value: str) -> bool:
    kind = _classify(name)
    if kind is _Name.ORDINARY or value.lower() in _NO_VALUE:
        return False
    if value.startswith(("/", "~/")) and os.path.exists(os.path.expanduser(value)):
        return False  # It is the file that holds the key.
    if kind is _Name.SECRET:
        return True
    return not (_ORDINARY_VALUE.fullmatch(value) or (name.lower().endswith("key") and _LOOKUP_KEY.fullmatch(value)))


def _is_partition(text: str, start: int) -> bool:
    """Returns whether the `NAME=VALUE` at `start` in `text` is only a folder's name."""
    folder = _PARTITION.match(text, start, start + 1000)
    if not folder or looks_like_key(folder["value"]):
        return False
    name = folder[0].partition("=")[0]
    return name == "token" or not is_secret_name(name)


def is_secret(name: str, value: str) -> bool:
    """Returns whether `value`, of the variable or the setting `name`, is a secret or holds one."""
    return isinstance(value, Secret) or _is_secret_by_name(name, value) or _hide_by_form(value) != value


def looks_like_key(text: str) -> bool:
    """Returns whether `text` is one long run of letters and digits, as a generated key is and a name or path is not."""
    if not re.fullmatch(r"[\w+=-]{12,}", text, re.ASCII):
        return False
    changes = len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]", text))
    return changes >= 4 or any(len(part) >= 12 and not part.isalpha() for part in re.split("[_-]", text))


def redact_urls(text: str) -> str:
    """Returns `text` with the password or token, and the signed query, of each URL hidden."""
    text = _URL_PASSWORD.sub(f"{HIDDEN}@", text)
    text = _URL_TOKEN.sub(f"{HIDDEN}@", text)
    return _SIGNED_QUERY.sub(rf"\1{HIDDEN}", text)


def _hide_by_form(text: str) -> str:
    text = _KEY_FORMS.sub(HIDDEN, text)
    if "://" not in text:
        return text
    # The search for URLs takes time in the square of a word's length, so it is given short pieces.
    return _PIECE.sub(lambda piece: redact_urls(piece[0]), text)


def known_keys() -> list[str]:
    """Returns the secrets that this process holds, the longest first: its secret variables, and its config's."""
    in_variables = [
        value for name, value in os.environ.items() if len(value) >= SHORTEST_KEY and _is_secret_by_name(name, value)
    ]
    return sorted({*in_variables, *_remembered}, key=len, reverse=True)


def redact(text: str, keys: Sequence[str] | None = None) -> str:
    """Returns `text` without the secrets that are known by their form, by their place in a URL or by their value.

    Args:
        text: Any text.
        keys: The values to hide. By default they are `known_keys()` and the strings of `data.options`, which an error
            may quote. A caller that asks whether `text` holds a secret gives `known_keys()` alone.
    """
    if keys is None:
        keys = known_keys()
        text = hide_source_strings(text, _source_strings)
    for key in keys:
        if len(key) >= _SHORTEST_HIDDEN:
            text = text.replace(key, HIDDEN)
        elif key in text:
            text = re.sub(rf"(?<![A-Za-z\d]){re.escape(key)}(?![A-Za-z\d])", HIDDEN, text)
    return _hide_by_form(text)


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields each scalar in nested settings with its dotted key. The items of a list share the list's key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, _joined(key, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value


def source_strings(value: Any, key: str = "") -> Iterator[str]:
    """Yields each string of `data.options` in nested settings, in every spelling in which an error may quote it."""
    for name, leaf in _leaves(value, key):
        if isinstance(leaf, str) and _is_source_option(name) and leaf.lower() not in _NO_VALUE:
            yield from (leaf, repr(leaf)[1:-1], json.dumps(leaf)[1:-1])
            # A client takes a URL or a path apart, and names only a piece of it.
            yield from filter(looks_like_key, re.findall(r"[\w+-]+", leaf))


def hide_source_strings(text: str, strings: Iterable[str]) -> str:
    """Returns `text` without `strings`. A short one or a plain word, such as `train`, is hidden only in quotes."""
    for string in sorted(strings, key=len, reverse=True):
        if len(string) < _SHORTEST_HIDDEN or re.fullmatch("[a-z]{1,14}", string):
            text = text.replace(f"'{string}'", f"'{HIDDEN}'").replace(f'"{string}"', f'"{HIDDEN}"')
        else:
            text = text.replace(string, HIDDEN)
    return text


def _is_source_option(key: str) -> bool:
    return f".{SOURCE_OPTIONS}." in f".{key}."


def redact_log(text: str, keys: Sequence[str] | None = None) -> str:
    """Does what `redact` does, and also hides each value that is printed after a secret's name.

    Trainers print their arguments and their environment, so a log may hold keys that this machine has never seen.
    """
    text = redact(text, keys)
    text = _CURL.sub(lambda command: _CURL_LOGIN.sub(rf"\g<flag>\g<quote>{HIDDEN}", command[0]), text)
    pieces = []
    copied = 0
    for match in _PRINTED_NAME.finditer(text):
        name = match["name"] or match["flag"]
        if match.start() < copied or _classify(name) is _Name.ORDINARY or _is_partition(text, match.start()):
            continue
        value = _PRINTED_VALUE.match(text, match.end(), match.end() + 10_000)
        if value and value.lastgroup and _is_printed_secret(name, value[value.lastgroup], match):
            pieces += [text[copied : value.start(value.lastgroup)], HIDDEN]
            copied = value.end(value.lastgroup)
    return "".join([*pieces, text[copied:]])


def _is_printed_secret(name: str, value: str, label: re.Match[str]) -> bool:
    """Returns whether `value` is a secret. `label` is where its `name` was found in the log."""
    text = label.string
    is_measurement = "pass" not in name.lower() and _MEASUREMENT.match(value)
    is_count = name.lower() == "pass" and _PASSED_TESTS.match(text, label.end())
    if is_measurement or is_count or _CODE.match(text, label.end()) or _NOT_A_PRINTED_SECRET.fullmatch(value):
        return False
    if name == "--secret" and (variable := value.rstrip(".`")).isidentifier():  # `launch` takes a variable's name.
        is_advice = text.endswith("Use ", 0, label.start())
        return not (variable.isupper() or variable in os.environ or is_advice)
    return _is_secret_by_name(name, value)


def redact_settings(value: Any, key: str = "") -> Any:
    """Returns a copy of nested JSON values with each secret hidden, and each string of `data.options`.

    Args:
        value: Dictionaries, lists and scalars, such as a config. It may be nested by section, or have dotted keys.
        key: The dotted key that `value` is stored under, if it has one.
    """
    if isinstance(value, dict):
        return {_hide_key(name): redact_settings(item, _joined(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_settings(item, key) for item in value]
    return HIDDEN if _is_source_option(key) and isinstance(value, str) else redact_setting(key, value)


def redact_setting(key: str, value: Any) -> Any:
    """Returns one string or number with what the rule recognises hidden. `data.options` is no exception to it here."""
    if type(value) is int and re.search(r"(passw(or)?d|secret|\bpin)$", key, re.IGNORECASE):
        return HIDDEN  # An override of digits alone is read as a number.
    if not isinstance(value, str):
        return value
    parents = key.split(".")[:-1]
    is_in_secret = any(is_secret_name(name) or name.lower().endswith("headers") for name in parents)
    if is_in_secret or _is_secret_by_name(key, value):
        return HIDDEN
    # The schema's own settings say what to open again, so how they are stored must not depend on the environment.
    is_option = any(name.endswith("options") for name in parents)
    return redact_log(value, known_keys()) if is_option else _hide_by_form(value)


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _hide_key(name: Any) -> Any:
    return _hide_by_form(name) if isinstance(name, str) else name


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a nested config as it may be written down. Doing so again changes nothing."""
    return redact_settings(dict(config))


def secrets_in(value: Any, key: str = "") -> Iterator[str]:
    """Yields the secrets in nested settings: what the rule recognises, and what looks like a key in `data.options`."""
    for name, leaf in _leaves(value, key):
        if redact_setting(name, leaf) != leaf:
            yield str(leaf)
        elif isinstance(leaf, str) and _is_source_option(name) and looks_like_key(leaf):
            yield leaf


def remember_secrets(settings: Mapping[str, Any]) -> None:
    """Has `redact` hide the secrets and the `data.options` of `settings` from now on, since an error may quote one."""
    _source_strings.update(source_strings(dict(settings)))
    for secret in secrets_in(dict(settings)):
        # A URL is known by its form, which leaves its host to be seen.
        if len(secret) >= _SHORTEST_HIDDEN and _hide_by_form(secret) == secret:
            _remembered.add(secret)


def remember_variables(text: str) -> None:
    """Has `redact` hide from now on the value of each secret variable that `text` names, however short it is."""
    for name in os.environ.keys() & set(re.findall(r"\w+", text)):
        if _is_secret_by_name(name, os.environ[name]):
            _remembered.add(os.environ[name])


def secret_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Yields the name of each flag or override whose value holds a secret, as `--env=MY_TOKEN=...` does."""
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if previous.startswith("--") and "=" not in previous and not argument.startswith("-"):
            argument = f"{previous}={argument}"
        # A name may follow a flag's own equals sign, or a comma.
        for match in re.finditer(r"(?<![\w.-])([\w.-]++)=", argument):
            takes_a_name = match[1] in ("--secret", "--key")  # Of a variable and of a file, in `launch`.
            if takes_a_name or _is_partition(argument, match.start()):
                continue
            if any(secrets_in(parse_literal(argument[match.end() :]), match[1])):
                yield match[1]
                break


def parse_literal(text: str) -> object:
    """Returns what an override's `text` spells as JSON, or else as a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def variable_redactor(environments: Iterable[Mapping[str, str]]) -> Callable[[str], str]:
    """Returns a function that replaces the value of each secret variable in `environments` by `<NAME>` in a text."""
    names: dict[str, str] = {}
    for variables in environments:
        for name, value in variables.items():
            if is_secret(name, value):
                # Output is read a line at a time, so each line of a value is hidden by itself.
                names.update({line: name for line in value.splitlines() if len(line) >= _SHORTEST_HIDDEN})
    if not names:
        return lambda text: text
    longest_first = sorted(names, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)))
    return lambda text: pattern.sub(lambda found: f"<{names[found[0]]}>", text)
