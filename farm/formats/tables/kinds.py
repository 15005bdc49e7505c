"""What a file is, where that is plain, for the message that refuses it."""

import re
from collections.abc import Collection

_AS_CSV, _UNPACK = "save it as CSV", "unpack it, or pack it with gzip"
_SIGNATURES = {
    rb"PK\x03\x04.*(xl/|opendocument\.spreadsheet)": f"a spreadsheet's workbook; {_AS_CSV}",
    rb"PK\x03\x04": f"a zip archive; {_UNPACK}",
    rb"\xd0\xcf\x11\xe0": f"an old Office file, such as an .xls workbook; {_AS_CSV}",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": f"packed with bzip2, xz, zstd or 7-Zip; {_UNPACK}",
    rb".{257}ustar[\0 ]": "a tar archive; unpack it",
    rb"SQLite format 3\0": "an SQLite database; if it is a store, `farm trials --t4 --db` writes what can be imported",
    rb"PAR1\x15|ARROW1\0": f"a Parquet or Arrow table; {_AS_CSV}",
    rb"\x89HDF\r|\x93NUMPY|\x80[\x04\x05]\x95": f"an HDF5, NumPy or pickle file; {_AS_CSV}",
    rb"%PDF-": "a PDF document",
    rb"\x7fELF": "a compiled program",
}
_TEXTS = {
    r"\s*\Z": "empty",
    r"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    r"(?i:\s*<(!doctype html|html))": "a web page; download the raw file",
    r"\s*<.*KttVersion": "KTT's XML output; have KTT write its results as JSON",
    r"\s*<[?\w]": "XML",
    r'\s*\[\s*\{.*"purpose"': "a list of trials; `farm trials --t4` writes what can be imported",
    r'\s*\[\s*([\]{["]|\d+\s*,)': "a JSON array",
    r'(?m:.*^\{\s*"[^"\n]*"\s*:)': "JSON with other text before it; remove that text",
    r"(?m:.*^\s*\.version \d.*\.target )": "PTX",
    r"(?m:(?=.*^target *= *[\"'])(?=.*^(source|operator) *=))": "a kernel's spec, which `farm tune` takes",
    r"(?m:.*^(#include\b|[^\n]*\b__global__\b))": "source code",
}
_KEYS = {
    "ConfigurationSpace": "a T1 file, which holds no results; `farm convert` turns it into a spec",
    "tune_params_keys": "a Kernel Tuner cache, which `farm import` reads",
    "tunable_parameters": "Kernel Tuner's list of best configs, from `store_results`; import the run's cache instead",
    "kernel_family": "the output of CLBlast's tuner",
    "benchmarks": "the output of Google Benchmark or pytest-benchmark",
    "$schema": "a JSON schema",
    "nbformat": "a Jupyter notebook",
    "results": "a file of results, which `farm import` reads",
    "metadata": "the metadata that goes with a T4 file; import the file of results beside it",
}
_START = 1 << 13


def of_bytes(content: bytes | bytearray) -> str | None:
    start = bytes(content[:_START])
    return next((kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def of_text(text: str) -> str | None:
    return next((kind for pattern, kind in _TEXTS.items() if re.match(pattern, text[:_START], re.DOTALL)), None)


def of_keys(keys: Collection[str]) -> str | None:
    """Of a JSON object."""
    lower = {key.lower() for key in keys}
    return next((kind for key, kind in _KEYS.items() if key.lower() in lower), None)
