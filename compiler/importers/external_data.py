"""Finding the files beside a model that hold its weights."""

import os
from pathlib import Path

from opsetc.graph import require


def data_file(model: Path, location: str) -> Path:
    """The file at `location`, with links followed. A model must not get the user's other files into its library."""
    require(isinstance(location, str) and "\0" not in location, f"its data is in {location!r}, which is no file name")
    folder = Path(os.path.realpath(model.parent))
    spelled, path = Path(os.path.normpath(folder / location)), Path(os.path.realpath(folder / location))
    outside = f"its data is in {location!r}, which lies outside the model's folder"
    require(spelled.is_relative_to(folder), outside)
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    inside = path.is_relative_to(folder) or path.parent == Path(os.path.realpath(model)).parent
    require(inside, f"{outside}, behind a symbolic link; copy the file in, as `cp -L` does")
    require(path.is_file(), f"its data is in {location!r}, but there is no such file beside the model")
    return path
