"""Running the `minqat` command in this process."""

import io
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest

from minqat.cli import main


def exit_status(*arguments):
    with mock.patch.object(sys, "argv", ["minqat", *map(str, arguments)]), pytest.raises(SystemExit) as exit:
        main()
    return exit.value.code


def printed_by(*arguments, status=0):
    with redirect_stdout(io.StringIO()) as output:
        assert exit_status(*arguments) == status, arguments
    return output.getvalue()
