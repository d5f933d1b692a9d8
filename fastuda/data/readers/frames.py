"""A pandas DataFrame, with paths or the images themselves in a column."""

from typing import Any

from fastuda.data.readers.columns import Origin
from fastuda.data.readers.tables import Table, samples_in_memory
from fastuda.runtime.errors import FastudaError


def frame_table(name: str, frame: Any) -> Table:
    origin, columns = Origin(name, "row"), {}
    if all(frame.index.names):  # as after `set_index("path")`
        frame = frame.reset_index([level for level in frame.index.names if level not in frame.columns])
    for heading, column in frame.items():
        if str(heading) in columns:
            raise FastudaError(f"{origin} has two columns called {heading!r}. Remove or rename one.")
        columns[str(heading)] = column.astype(object).where(column.notna(), None).tolist()
    first = {heading: next((each for each in cells if each is not None), None) for heading, cells in columns.items()}
    return Table(
        origin,
        len(frame),
        first,
        columns.__getitem__,
        lambda heading: samples_in_memory(origin, len(frame), columns[heading].__getitem__),
    )
