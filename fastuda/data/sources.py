"""Several sources as one, with their classes matched by name."""

import numpy as np

from fastuda.data.classes import Classes
from fastuda.data.index import Index, Integers, check_image_count, make_index
from fastuda.runtime.console import say
from fastuda.runtime.errors import FastudaError, some


def join_sources(sources: list[Index]) -> tuple[Index, Integers | None]:
    """The images of all, and for several sources the number of each image's own. A class keeps its first spelling."""
    if len(sources) == 1:
        return sources[0], None
    origin = " and ".join(source.origin for source in sources)
    check_image_count(origin, sum(map(len, sources)))
    first, names = sources[0], []
    classes, *_ = (Classes.of_source(source, fewest=1) for source in sources)
    for source in sources:
        places = classes.places(source)
        if not places:
            raise FastudaError(
                f"The source {source.origin} has no class in common with those before it: it has "
                f"{some(source.classes, len(source.classes))}. Give one class one name in all sources."
            )
        if new := [name for name in source.classes if name not in places]:
            say(f"The source {source.origin} adds the classes {some(new, len(new), limit=10)}.")
        spelling = [classes.names[places[name]] if name in places else name for name in source.classes]
        names += [spelling[label] for label in source.labels.tolist()]
        classes = Classes((*classes.names, *new), classes.numbers, classes.folders)
    joined = make_index(origin, [path for source in sources for path in source.paths], names)
    origins = np.repeat(np.arange(len(sources)), list(map(len, sources)))
    return Index(origin, joined.paths, joined.labels, joined.classes, first.numbers, first.folders), origins
