"""Test anyone's quantizer: name its arithmetic, and explain its faults."""

from minqat.oracle.cases import vectors
from minqat.oracle.checking import assert_matches, check
from minqat.oracle.counterexamples import separating_input
from minqat.oracle.dialects import Dialect, dialect, dialects
from minqat.oracle.dumps import Dump, DumpVerdict, dump
from minqat.oracle.exact import Worked
from minqat.oracle.verdict import Verdict

__all__ = [
    "Dialect",
    "Dump",
    "DumpVerdict",
    "Verdict",
    "Worked",
    "assert_matches",
    "check",
    "dialect",
    "dialects",
    "dump",
    "separating_input",
    "vectors",
]
