import pytest

from tests.support.commands import exit_status


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and returns its standard output, or its error if the status is 2."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        found, printed = exit_status(*arguments), capsys.readouterr()
        assert found == status, printed
        assert status != 2 or not printed.out
        return printed.err if status == 2 else printed.out

    return run
