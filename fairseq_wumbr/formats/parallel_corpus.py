"""Sources and their outputs as two aligned files, as `fairseq-preprocess` reads them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fairseq_wumbr.core.atomic import StrPath, atomic_path
from fairseq_wumbr.formats.lines import open_for_writing


@contextmanager
def corpus_writer(sources: StrPath, outputs: StrPath) -> Iterator[Callable[[str, str], None]]:
    """Yields a function that adds a pair. The files get their names if the block ends well.

    A pair with an empty side teaches a model nothing, and is left out.
    """
    with ExitStack() as stack:
        paths = [stack.enter_context(atomic_path(path)) for path in (sources, outputs)]
        files = [
            stack.enter_context(open_for_writing(temporary, name))
            for temporary, name in zip(paths, (sources, outputs), strict=True)
        ]

        def add(source: str, output: str) -> None:
            if source.strip() and output.strip():
                for file, text in zip(files, (source, output), strict=True):
                    # Any kind of line break would shift one side for some reader.
                    file.write(f"{' '.join(text.splitlines())}\n".encode())

        yield add
