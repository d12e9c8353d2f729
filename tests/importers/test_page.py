import runpy

from tests.support.paths import ROOT


def test_the_table_of_ops_is_current():
    """Run docs/supported_ops.py to write it again."""
    script = runpy.run_path(str(ROOT / "docs" / "supported_ops.py"))
    assert script["PAGE"].read_text("utf-8").endswith(script["section"]())
