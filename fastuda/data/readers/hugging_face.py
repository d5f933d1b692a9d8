"""A Hugging Face data set, read as it is stored: without its format or transform, and with its images undecoded."""

from typing import Any

from fastuda.data.readers.columns import Origin
from fastuda.data.readers.tables import Table, samples_in_memory


def hugging_face_table(name: str, dataset: Any) -> Table:
    from datasets import ClassLabel

    origin, stored = Origin(name, "row"), dataset.with_format("arrow")

    def images(heading: str) -> list[str]:
        alone = stored.select_columns([heading])
        return samples_in_memory(origin, len(alone), lambda row: alone[row][heading][0].as_py())

    return Table(
        origin,
        len(stored),
        next(iter(stored[:1].to_pylist()), {}),
        lambda heading: stored.select_columns([heading])[:][heading].to_pylist(),
        images,
        {heading: feature.names for heading, feature in dataset.features.items() if isinstance(feature, ClassLabel)},
    )
