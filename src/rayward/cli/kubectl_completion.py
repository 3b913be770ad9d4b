"""The entry point that kubectl calls to complete `kubectl rayward`."""

import sys

from click.shell_completion import ShellComplete

from rayward.cli.main import main

# kubectl's completion directives: whether the shell falls back to file names.
_DIRECTIVE_FILES, _DIRECTIVE_NO_FILES = ":0", ":4"


def complete_for_kubectl() -> None:
    """Run `kubectl_complete-rayward`, which kubectl calls with the arguments typed so far."""
    *arguments, incomplete = sys.argv[1:] or [""]
    items = ShellComplete(main, {}, "rayward", "").get_completions(arguments, incomplete)
    for item in items:
        if item.type == "plain":
            print(f"{item.value}\t{item.help}" if item.help else item.value)
    print(_DIRECTIVE_FILES if any(item.type != "plain" for item in items) else _DIRECTIVE_NO_FILES)
