"""`maxtrn chat`: a conversation with a model in the terminal."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from maxtrn.cli import job
from maxtrn.cli.arguments import add_model, add_overrides, printable, read_model
from maxtrn.cli.sampling_flags import add_sampling_flags, read_sampling_flags
from maxtrn.errors import InputError
from maxtrn.storage.standard_streams import tell

if TYPE_CHECKING:
    from maxtrn.inference.conversation import Conversation

_HELP = (
    "/clear starts again, /undo takes back the last exchange, and /exit or Ctrl-D leaves. End a line with \\ to go on."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_overrides(parser, "kernels.*, or mesh.* for a model too large for one device")
    parser.add_argument("--system", metavar="TEXT", help="a system turn to come first")
    add_sampling_flags(parser, max_tokens=512)


def run(arguments: argparse.Namespace) -> None:
    sampling = read_sampling_flags(arguments)
    if job.process_count() > 1:
        raise InputError("chat reads one terminal, so it runs in one process. On several, use generate --prompts.")
    model, _ = read_model(arguments)
    from maxtrn.inference.conversation import Conversation

    conversation = Conversation(model, arguments.system, **sampling)
    tell(f"{_HELP}\nThe first reply begins once the model is compiled.")
    while (text := _read_message()) not in (None, "/exit", "/quit"):
        if text == "/clear":
            conversation.clear()
            tell("The conversation is empty.")
        elif text == "/undo":
            tell("The last exchange is taken back." if conversation.undo() else "There is nothing to take back.")
        elif text == "/help":
            tell(_HELP)
        elif text and text.strip():
            _reply(conversation, text)


def _read_message() -> str | None:
    """Returns the next message, or None at the end of the input."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` its editing keys and its history.

    lines: list[str] = []
    try:
        while (line := input(("... " if lines else ">>> ") if is_terminal else "").removesuffix("\r")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) if lines else None
    except KeyboardInterrupt:
        if not is_terminal:
            raise
        tell("\nThat message was dropped. /exit or Ctrl-D leaves.")
        return ""
    except UnicodeError:
        raise InputError("The input is not valid Unicode. Check the terminal's encoding.") from None
    return "\n".join([*lines, line])


def _reply(conversation: "Conversation", text: str) -> None:
    """Prints the reply as it is written, and then whatever cut it short."""

    def write(piece: str) -> None:
        print(printable(piece, keep_controls=not sys.stdout.isatty()), end="", flush=True)

    try:
        notice = conversation.say(text, write)
    except InputError as error:  # The conversation is as it was, and can go on.
        tell(str(error))
        return
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        notice = "Stopped. That exchange is left out of the conversation."
    print(flush=True)
    if notice:
        tell(notice)
