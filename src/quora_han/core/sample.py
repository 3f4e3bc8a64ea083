"""Where the packaged sample is, and when it stands in for the competition's data."""

from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "sample"
SAMPLE_NOTICE = (
    "This is the packaged SAMPLE: about 700 model-written, model-labelled questions. Its scores "
    "say nothing about the competition. For the real data, run `make download` (`quora-han kaggle "
    "download`), or put the competition's files in input/."
)


def input_or_sample(folder: Path | str = "input") -> Path:
    """`folder` if it holds anything but its README, and otherwise the packaged sample."""
    folder = Path(folder)
    for path in folder.glob("*"):
        is_hidden = path.name.startswith(".")
        if path.name != "README.md" and not is_hidden:
            return folder
    return SAMPLE
