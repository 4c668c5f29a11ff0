"""The code recipe's corpus: how its preparation grows, and what compressors need for the held-out files.

    python benchmarks/corpus.py

The large corpus is ten copies of the standard library, each with other letters, so that no file is a duplicate.
"""

import argparse
import gzip
import lzma
import multiprocessing
import os
import string
import tempfile
import time
from pathlib import Path

from abreast.recipes.code import Config, corpus, sources
from abreast.recipes.code.tokens import Tokenizer


def write_copies(folder, copies):
    folder.mkdir()
    for source in sources.scan([]).found:
        for copy in range(copies):
            rotation = str.maketrans(string.ascii_lowercase, (2 * string.ascii_lowercase)[copy : copy + 26])
            (folder / f"{source.digest}-{copy}.py").write_text(
                f"# {copy}\n" + source.read().translate(rotation), "utf-8"
            )


def kilobytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def prepare(folder):
    """Returns its megabytes, the seconds, and how far the peak of memory lies above that of the imports."""
    before, began = kilobytes("VmRSS"), time.perf_counter()
    train, held_out = (found := sources.scan([folder])).split()
    tokenizer = Tokenizer(corpus.learn_tokens(train, Config.vocabulary))
    for part in (train, held_out):
        corpus.Windows(corpus.encode(part, tokenizer), Config.length)
    seconds = time.perf_counter() - began
    return sum(source.nbytes for source in found.found) / 1e6, seconds, (kilobytes("VmHWM") - before) / 1e3


def growth(root):
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    results = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for copies in (1, 10):
            write_copies(folder := root / str(copies), copies)
            megabytes, seconds, memory = pool.apply(prepare, [folder])
            cached = pool.apply(prepare, [folder])[1]
            print(f"{megabytes:4.0f} MB: {seconds:5.1f} s and {memory:.0f} MB of memory; {cached:.1f} s when cached")
            results.append(seconds)
    print(f"Ten times the source takes {results[1] / results[0]:.1f} times as long")


def compressors():
    text = "".join(source.read() for source in sources.scan([]).split()[1]).encode()
    sizes = {"gzip -9": gzip.compress(text, 9), "xz -9e": lzma.compress(text, preset=9 | lzma.PRESET_EXTREME)}
    print(f"The {len(text):,} held-out bytes, as one stream:")
    for name, packed in sizes.items():
        print(f"  {name} needs {8 * len(packed) / len(text):.3f} bits per byte")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    compressors()
    with tempfile.TemporaryDirectory() as temporary:
        growth(Path(temporary))
