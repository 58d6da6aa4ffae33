"""Builds the pieces of Bash that the frameworks' scripts share."""

import shlex


def write_file(path: str, text: str) -> str:
    """Returns Bash that writes a file. Hosts that share the folder never see it half written."""
    target = shlex.quote(path)
    scratch = f'{target}."$HOSTNAME.$$"'
    return f'mkdir -p "$(dirname {target})"\nprintf %s {shlex.quote(text)} > {scratch}\nmv {scratch} {target}'


def prepend_path(variable: str, *folders: str) -> str:
    """Returns Bash that puts `folders` at the front of a search path, such as `PYTHONPATH`."""
    return f'export {variable}={shlex.quote(":".join(folders))}"${{{variable}:+:${variable}}}"'


def download(repository: str, folder: str, *patterns: str) -> str:
    """Returns Bash that downloads the files of a Hugging Face repository that match `patterns`.

    It calls the library from Python, because the library's own command has changed its name.
    """
    code = (
        "import sys, huggingface_hub as hub; _, name, to, *files = sys.argv; "
        "print(hub.snapshot_download(name, local_dir=to, allow_patterns=files))"
    )
    return shlex.join(["python", "-c", code, repository, folder, *patterns])
