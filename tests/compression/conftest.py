import sys

import pytest

from minqat.cli import main


@pytest.fixture
def quantize(tmp_path, monkeypatch, capsys):
    """Runs `minqat quantize` in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["minqat", "quantize", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        return printed

    return run
