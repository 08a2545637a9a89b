"""The file of `--matrices`: NumPy's .npz, with one array for each sentence, named by its id."""

from collections.abc import Iterator
from contextlib import contextmanager
from zipfile import ZipFile, ZipInfo

import numpy as np

from fairseq_wumbr.core.atomic import StrPath, atomic_path


class MatrixWriter:
    """Appends arrays one at a time, where `numpy.savez` would need them all in memory."""

    def __init__(self, archive: ZipFile):
        self._archive = archive

    def write(self, id: int, matrix: np.ndarray) -> None:
        # A bare ZipInfo has no time in it, so the same run gives the same bytes.
        with self._archive.open(ZipInfo(f"{id}.npy"), "w") as stream:
            np.save(stream, matrix, allow_pickle=False)


@contextmanager
def matrix_writer(path: StrPath) -> Iterator[MatrixWriter]:
    """The file gets its name only if the block ends without an error."""
    with atomic_path(path) as temporary, ZipFile(temporary, "w") as archive:
        yield MatrixWriter(archive)
