"""Writes the last section of importing.md from the importers' own table. A test keeps the page current."""

from pathlib import Path

from minqat.importers import supported_ops

PAGE = Path(__file__).with_name("importing.md")
HEADING = "## Supported ops\n"
REACHES = {
    "activations": "On any values",
    "masks": "On masks, indices, constants and shapes",
    "constants": "On constants and shapes",
}


def section() -> str:
    lines = [HEADING, "`python docs/supported_ops.py` generates this section from `minqat.importers.supported_ops()`."]
    for format in ("ONNX", "TFLite"):
        ops = [op for op in supported_ops() if op.format == format]
        lines += ["", f"### {format}", "", "| Ops | Supported |", "|---|---|"]
        for reach, words in REACHES.items():
            lines.append(
                f"| {', '.join(f'`{op.name}`' for op in ops if op.reach == reach and not op.note)} | {words} |"
            )
        for note in dict.fromkeys(op.note for op in ops if op.note):
            lines.append(
                f"| {', '.join(f'`{op.name}`' for op in ops if op.note == note)} | {note[0].upper()}{note[1:]} |"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + section(), "utf-8")
