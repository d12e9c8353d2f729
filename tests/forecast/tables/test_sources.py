"""Every kind of file and frame gives the table, or a message that says what it is."""

import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from minqat import MinqatError
from tests.support.tables import read

FRAME = pd.DataFrame({"shop": ["007", "b"] * 12, "y": np.arange(24) / 2})


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "T.TSV.GZ"])
def test_compressed_text(name, tmp_path):
    kind = {"gz": "gzip"}.get(suffix := name.rpartition(".")[2].lower(), suffix)
    FRAME.to_csv(path := tmp_path / name, index=False, sep="\t" if "TSV" in name else ",", compression=kind)
    assert_array_equal(read(path).target, FRAME.y)
    for damaged in (path.read_bytes()[:-9], b"y\n1\n2\n" * 9):
        path.write_bytes(damaged)
        with pytest.raises(MinqatError, match="Cannot unpack"):
            read(path)


@pytest.mark.parametrize(("name", "message"), [("t.xlsx", "Excel workbook.*as CSV"), ("t.csv.zip", "archive. Unpack")])
def test_what_is_not_read_is_named(name, message, tmp_path):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("sheet", "y\n1\n")
    with pytest.raises(MinqatError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "separator"), [("t.tsv", "\t"), ("t.tsv", ";"), ("t.xls", "\t")])
def test_text_under_any_suffix(name, separator, tmp_path):
    place = "Springfield, Greene County, Missouri, US" if (name, separator) == ("t.tsv", "\t") else "x"
    FRAME.assign(place=place).to_csv(tmp_path / name, index=False, sep=separator)
    assert_array_equal(read(tmp_path / name).target, FRAME.y)


def test_a_folder_of_parquet_files(tmp_path):
    with pytest.raises(MinqatError, match="holds no Parquet file"):
        read(tmp_path)
    (parts := tmp_path / "y=1" / "it's [parts]").mkdir(parents=True)
    for index in range(12):
        FRAME[2 * index : 2 * index + 2].to_parquet(parts / f"part.{index}.parquet")
    FRAME.to_parquet(parts / "_copy.parquet")
    assert_array_equal(read(parts).target, FRAME.y)
    FRAME.to_parquet(tmp_path / "shops", partition_cols=["shop"])
    panel = read(tmp_path / "shops", series="shop")
    assert (panel.keys, panel.target.tolist()) == ([("007",), ("b",)], [*FRAME.y[::2], *FRAME.y[1::2]])


@pytest.mark.parametrize("names", [range(1990, 2000), [f"1/{day}/20" for day in range(1, 11)]])
def test_a_wide_table_is_to_be_reshaped(names):
    frame = pd.DataFrame(np.ones((2, 10)), columns=names).assign(country=["a", "b"])
    with pytest.raises(MinqatError, match="one row for each series and time"):
        read(frame, series="country")


def test_polars_needs_no_pyarrow():
    script = """
import sys
sys.modules.update(pyarrow=None, pandas=None)
import polars as pl
from minqat.forecast.tables.columns import Columns
from minqat.forecast.tables.panel import read_panel
for table in (pl.DataFrame({"y": [1.5, None], "k": ["a", "b"]}), {"y": [1.5, 2], "k": ["a", "b"]}):
    panel = read_panel(table, Columns("y", known="k"))
    print(panel.target[0], *panel.labels["k"].values)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "1.5 a b\n" * 2, result.stderr


@pytest.mark.parametrize("kind", [float, int])
def test_a_mask_marks_missing_values(kind):
    masked = np.ma.masked_array(np.array([1, -999, 3], kind), [0, 1, 0])
    assert_array_equal(read({"y": masked}).target, [1, np.nan, 3])
    assert masked.data[1] == -999


def test_nan_among_text_is_missing():
    values, codes = read({"y": [1, 2, 3], "k": ["a", float("nan"), "b"]}, known="k").labels["k"]
    assert (values.tolist(), codes.tolist()) == (["a", "b"], [0, -1, 1])


@pytest.mark.parametrize("build", [dict, lambda columns: pd.DataFrame(columns, dtype=object)])
def test_a_rare_fraction_among_python_integers_is_kept(build):
    values = [1, None, *[1] * 5000, 2.5, 1]
    assert_array_equal(read(build({"y": values})).target, np.array(values, float))


@pytest.mark.parametrize("build", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_s_names_are_its_own(build):
    assert read(build({"Y": [9, 9], "y": [1, 2]})).target.tolist() == [1, 2]


def test_any_type_of_pandas_may_stand_in_a_frame():
    frame = FRAME.assign(bins=pd.cut(FRAME.y, [1, 5, 20]), spans=pd.interval_range(0, 24), z=1j)
    values, codes = read(frame, known="bins", categorical="bins").labels["bins"]
    assert len(values) == 2
    assert_array_equal(codes, frame.bins.cat.codes)


@pytest.mark.parametrize("other", ["NORTH", "North.", "Ｎｏｒｔｈ"])
@pytest.mark.parametrize("part", ["series", "known"])
def test_labels_that_look_alike_are_named(other, part, caplog):
    read({"y": [1, 2, 3], "shop": ["North", other, "South"]}, **{part: "shop"})
    assert f"{other!r}" in caplog.text and "count as different" in caplog.text


def test_no_part_of_a_folder_is_lost_without_a_word(tmp_path, caplog):
    (folder := tmp_path / "table").mkdir(), (elsewhere := tmp_path / "elsewhere").mkdir()
    (folder / "more").symlink_to(elsewhere)
    (folder / "notes.txt").write_text("no table")
    FRAME[:8].to_parquet(folder / "0.parquet"), FRAME[8:16].to_parquet(folder / "000001_0")
    FRAME[16:].rename(columns={"shop": "store"}).to_parquet(elsewhere / "2.parq")
    assert_array_equal(read(folder).target, FRAME.y)
    assert "Only 2 of the 3 files" in caplog.text


def test_a_ragged_column_is_named():
    with pytest.raises(MinqatError, match="Column 'y'"):
        read({"y": [[1], [2, 3]]})
