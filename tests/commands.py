import sys
from unittest import mock

from attn8 import cli


def attn8_command(*arguments):
    """Runs the command in this process, and returns its exit status."""
    with mock.patch.object(sys, "argv", ["attn8", *map(str, arguments)]):
        try:
            cli.main()
        except SystemExit as end:
            return end.code
    return 0
