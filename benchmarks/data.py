"""Seeded data sets, made when they are first needed and then kept."""

import random
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, repeat
from pathlib import Path
from string import ascii_lowercase

FOLDER_SIZE = 1_000


@dataclass(frozen=True)
class Data:
    cache: Path
    scale: float = 1.0
    given: Path | None = None  # a folder whose docs/, tiny/ and table.csv are used as they are

    def scaled(self, number: int, least: int = 1) -> int:
        return max(least, round(number * self.scale))

    def docs(self) -> Path:
        return self.find("docs", self.scaled(40_000), _docs)

    def tiny(self) -> Path:
        return self.find("tiny", self.scaled(200_000), _tiny)

    def table(self) -> Path:
        return self.find("table.csv", self.scaled(5_000_000), _table)

    def parquet(self) -> Path:
        """Return the table as Parquet, in row groups of 125,000."""

        def convert(path: Path, rows: int) -> None:
            import pyarrow.csv
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.csv.read_csv(self.table()), path, min(125_000, 1 + rows // 8))

        return self.find("row-groups.parquet", self.scaled(5_000_000), convert)

    def empty_files(self, count: int) -> Path:
        return self.find("empty", count, lambda root, count: _spread(root, repeat("", count)))

    def find(self, name: str, size: int, make: Callable[[Path, int], None]) -> Path:
        """Return a data set of this size, which `make` writes if it is not there yet."""
        if self.given and (self.given / name).exists():
            return self.given / name
        folder = self.cache / f"{Path(name).stem}-{size}"
        if not folder.exists():
            print(f"making {folder / name}", file=sys.stderr)
            unfinished = folder.with_suffix(".part")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            make(unfinished / name, size)
            unfinished.rename(folder)
        return folder / name


def _spread(root: Path, texts: Iterable[str]) -> None:
    for number, text in enumerate(texts):
        group, place = divmod(number, FOLDER_SIZE)
        if not place:
            (folder := root / f"{group:04}").mkdir(parents=True)
        (folder / f"{number:07}.txt").write_text(text)


def _docs(root: Path, count: int) -> None:
    """Lines of 12 words, about 5 KB a file, log-normal. 200,000 words by Zipf's law, common ones short."""
    dice = random.Random("docs")
    ranks = range(200_000)
    vocabulary = ["".join(dice.choices(ascii_lowercase, k=2 + rank.bit_length() // 3)) for rank in ranks]
    zipf = list(accumulate((rank + 1) ** -1.1 for rank in ranks))
    # Drawing every word would take minutes, so a line is a random window on one long draw.
    corpus = dice.choices(vocabulary, cum_weights=zipf, k=100 * min(count, 40_000))

    def document() -> str:
        starts = dice.choices(range(len(corpus) - 12), k=int(dice.lognormvariate(4.2, 0.7)) or 1)
        return "".join(f"{' '.join(corpus[start : start + 12])}\n" for start in starts)

    _spread(root, (document() for _ in range(count)))


def _tiny(root: Path, count: int) -> None:
    _spread(root, map("{}\n".format, range(count)))


def _table(path: Path, rows: int) -> None:
    """400 stations, with temperatures from -40.0 to 50.0."""
    dice = random.Random("table")
    with path.open("w") as file:
        file.write("station,temperature\n")
        file.writelines(
            f"station {dice.randrange(400):03},{dice.randrange(-400, 501) / 10}\n" for _ in range(rows)
        )
