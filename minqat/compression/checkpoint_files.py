"""From one checkpoint's files to another's: safetensors, in one file or in shards, and GGUF."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from minqat.compression.checkpoint import Conversion, Outcome, is_named
from minqat.compression.prequantized import lone_scales, quantized_layers
from minqat.core.errors import MinqatError, suggest
from minqat.export import gguf, gguf_metadata
from minqat.formats.file import Entry, open_checkpoint, stored_tensors, write_checkpoint
from minqat.integer import file as model_file
from minqat.io import shards
from minqat.io.files import make_folder, refuse_to_replace, replacing
from minqat.io.safetensors import load_header

Warn: TypeAlias = Callable[[str], None]


class Shard(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


class Source(NamedTuple):
    """An open checkpoint. One that is a single file has one shard."""

    files: list[Path]
    shards: list[Shard]
    shard_index: shards.Index | None = None
    fields: gguf_metadata.Fields | None = None  # the metadata of a GGUF file

    @property
    def entries(self) -> dict[str, Entry]:
        return {name: entry for shard in self.shards for name, entry in shard.entries.items()}


class Converted(NamedTuple):
    outcomes: list[Outcome]
    output: Path  # the file, or the index
    source_bytes: int
    bytes: int


def convert_checkpoint(
    conversion: Conversion, path: Path, output: Path, warn: Warn, progress: Callable[[int, int], None]
) -> Converted:
    """`progress` is told how many tensors are done, and of how many."""
    if gguf.is_gguf(output):
        conversion = dataclasses.replace(conversion, codec=gguf.codec_for(conversion.codec))
    with _opened(path) as source:
        entries, outcomes = source.entries, []
        if not entries:
            raise MinqatError(f"{path} holds no tensors.")
        for pattern in conversion.keep:
            if not any(is_named(name, pattern) for name in entries):
                raise MinqatError(f"--keep {pattern!r} matches no tensor. {suggest(pattern, entries)}")
        files = _outputs(source, output)
        conversion = dataclasses.replace(conversion, reasons=_reasons_to_leave(source, output, warn))

        @contextmanager
        def converted(these: Mapping[str, Entry]) -> Iterator[dict[str, Entry]]:
            # Both kinds of file begin with every tensor's size, which is known only once each has been tried. So new
            # bytes wait in a scratch file: beside the output, because the system's temporary folder may be memory.
            with tempfile.TemporaryFile(dir=files[0].parent) as scratch:
                results = {}
                for name, entry in these.items():
                    results[name], outcome = conversion(name, entry, scratch)
                    outcomes.append(_in_gguf(outcome, results[name]) if gguf.is_gguf(output) else outcome)
                    progress(len(outcomes), len(entries))
                yield results

        if source.shard_index and len(files) > 1:
            with _folder(files[0].parent), ExitStack() as stack:
                # No file takes its place until all are written, and the index goes last.
                index, held = stack.enter_context(replacing(files[0])), {}
                for shard, target in zip(source.shards, files[1:]):
                    file = stack.enter_context(replacing(target))
                    with converted(shard.entries) as results:
                        write_checkpoint(file, results, shard.metadata)
                    file.flush()
                    held[target.name] = stored_tensors(results)
                _require_apart(held)
                index.write(source.shard_index.rewritten(held))
                index.flush()
        else:
            with replacing(output) as file, converted(entries) as results:
                if not gguf.is_gguf(output):
                    write_checkpoint(file, results, _texts(source, warn))
                elif source.fields is None:
                    gguf.write_gguf(file, results, gguf.fields_of_texts(_texts(source, warn)), warn)
                else:
                    gguf.write_gguf(file, results, gguf.fields_in_format(source.fields, conversion.codec), warn)
    before, after = (sum(file.stat().st_size for file in each) for each in (source.files, files))
    return Converted(outcomes, files[0], before, after)


@contextmanager
def _opened(path: Path) -> Iterator[Source]:
    with _reaching():
        path = shards.file_in(path) if path.is_dir() else path
    with ExitStack() as stack:
        if gguf.is_gguf(path):
            entries, fields = stack.enter_context(gguf.open_gguf(path))
            yield Source([path], [Shard(entries, {})], fields=fields)
        elif index := shards.read_index(path):
            files = [path.parent / name for name in index.shards]
            opened = [Shard(*stack.enter_context(open_checkpoint(file))) for file in files]
            held = {file.name: stored_tensors(shard.entries) for file, shard in zip(files, opened)}
            index.require_contents(held)
            _require_apart(held)
            yield Source([path, *files], opened, index)
        elif _holds_an_integer_model(path):
            raise MinqatError(
                f"{path} is an integer model already. For other bits: minqat train --from RUN --bits w4a8"
            )
        else:
            yield Source([path], [Shard(*stack.enter_context(open_checkpoint(path)))])


def _holds_an_integer_model(path: Path) -> bool:
    try:
        return load_header(path, model_file.MAX_HEADER_BYTES).get("format") == model_file.FORMAT
    except MinqatError:
        return False  # reading it as a checkpoint says what is wrong


def _require_apart(held: Mapping[str, Mapping[str, object]]) -> None:
    homes: dict[str, str] = {}
    for shard, names in held.items():
        for name in names:
            if homes.setdefault(name, shard) != shard:
                raise MinqatError(f"Both {homes[name]} and {shard} have a tensor named {name!r}. Rename one.")


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MinqatError(f"Cannot reach {error.filename}: {error.strerror}.") from None


def _outputs(source: Source, output: Path) -> list[Path]:
    """The one file to write, or an index and its shards."""
    with _reaching():
        is_folder, files = output.is_dir(), [output]
    if source.shard_index and not (gguf.is_gguf(output) or output.suffix.lower() == ".safetensors"):
        index = output if shards.is_index(output) and not is_folder else output / source.shard_index.path.name
        files = [index, *source.shard_index.shards_beside(index)]
    elif is_folder:
        raise MinqatError(f"{output} is a folder. Name the file to write.")
    elif output.name.lower().endswith(".index.json"):
        raise MinqatError(f"{source.files[0]} is not in shards, so it needs no index. Name a .safetensors file.")
    for file in files:
        refuse_to_replace(file, "the input file", *source.files)
    return files


@contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Make a folder if there is none, and take it away again if nothing is put in it."""
    is_new = not path.exists()
    make_folder(path)
    try:
        yield
    finally:
        if is_new:
            with suppress(OSError):
                path.rmdir()


def _reasons_to_leave(source: Source, output: Path, warn: Warn) -> dict[str, str]:
    """By name, for the tensors that would lose their meaning."""
    entries = source.entries
    reasons = dict.fromkeys(lone_scales(entries), "It is a quantizer's scale or zero point.")
    if layers := quantized_layers(entries):
        found, mend = f"Another tool has quantized {min(layers)!r}", "Dequantize the checkpoint with that tool first."
        if gguf.is_gguf(output) and source.fields is None:
            raise MinqatError(f"{found}, and in GGUF its codes would pass for weights. {mend}")
        warn(f"Warning: {found}, so {len(layers)} tensors of such layers are copied, not converted. {mend}")
        reasons |= dict.fromkeys(layers, "Another tool has quantized its layer.")
    if source.fields is not None and gguf_metadata.is_model(source.fields) and gguf.is_gguf(output):
        matrices = [name for name in gguf.run_as_floats(entries) if len(entries[name].shape) > 1]
        reasons |= dict.fromkeys(matrices, "llama.cpp needs it as it is.")
    return reasons


def _texts(source: Source, warn: Warn) -> dict[str, str]:
    """The metadata of the whole checkpoint, as safetensors keeps it."""
    if source.fields is not None:
        return gguf_metadata.as_texts(source.fields, warn)
    texts: dict[str, str] = {}
    pairs = [pair for shard in source.shards for pair in shard.metadata.items()]
    if differing := [key for key, text in pairs if texts.setdefault(key, text) != text]:
        warn(f"The shards differ in the metadata {differing[0]!r}. Where they differ, the first one's is kept.")
    return texts


def _in_gguf(outcome: Outcome, entry: Entry) -> Outcome:
    kind, left = gguf.stored_format(outcome.name, entry), outcome.left
    if gguf.is_widened(entry):
        left = f"{left} GGUF has no {outcome.format}, so its values are {kind}."
    return dataclasses.replace(outcome, format=kind, bytes=gguf.stored_bytes(outcome.name, entry), left=left)
