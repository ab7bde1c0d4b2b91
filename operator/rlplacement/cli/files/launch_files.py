"""Finds and reads the scripts and configs that `rlplacement import` is given, and those that they name."""

import os.path
import re
from pathlib import Path

from rlplacement.cli.files.documents import MANIFEST_LIMIT, parse_documents, read_text, source_name
from rlplacement.cli.messages import BadInput
from rlplacement.importer import unknown
from rlplacement.importer.hydra import ConfigFile

_PACKAGE_LINE = re.compile(r"^#\s*@package\s+([\w.]+)", re.MULTILINE)
# A file's name alone, such as `env.sh`, says too little about which file is meant.
_SHORTEST_ENDING = 2
_LONGEST_ENDING = 12


class LaunchFiles:
    """Each file is read once, as standard input must be."""

    def __init__(self, first: str) -> None:
        self._folders = list(Path(os.path.abspath(first)).parents)  # noqa: PTH100 (keeps links)
        self._texts: dict[str, str] = {}
        self._configs: dict[tuple[str, str | None], ConfigFile] = {}

    def find(self, path: str, *, elsewhere: bool = True) -> str | None:
        """A script may name `/root/slime/scripts/models/a.sh`, while here the checkout is somewhere else.

        So the path's endings are tried too, longest first, in each folder that the first file lies under.
        """
        candidates = [path]
        if elsewhere:
            parts = [part for part in unknown.without_marks(path, "/...").split("/") if part]
            lengths = range(min(len(parts), _LONGEST_ENDING), _SHORTEST_ENDING - 1, -1)
            candidates += [str(folder.joinpath(*parts[-n:])) for n in lengths for folder in self._folders]
            # A relative path in a script is meant from where it is run, which is often its own folder.
            if path.startswith(here := f"{Path.cwd()}/"):
                candidates.insert(1, str(self._folders[0] / path.removeprefix(here)))
        return next(filter(os.path.isfile, candidates), None)

    def text(self, path: str) -> str:
        if path not in self._texts:
            self._texts[path] = read_text(path, MANIFEST_LIMIT)
        return self._texts[path]

    @property
    def texts(self) -> list[str]:
        """Those of all the files that were read so far."""
        return list(self._texts.values())

    def script(self, path: str) -> tuple[str, str] | None:
        """A file that a script sources or starts, or None if there is no such text file."""
        try:
            return (found, self.text(found)) if (found := self.find(path)) else None
        except BadInput:
            return None

    def config(self, path: str, text: str | None = None) -> ConfigFile:
        if (path, text) not in self._configs:
            self._configs[path, text] = _parsed(self.text(path) if text is None else text, source_name(path))
        return self._configs[path, text]


def _parsed(text: str, source: str) -> ConfigFile:
    # Scalars are read as text, because RLinf's `1:0` and a node group named `4090` are not numbers.
    documents = parse_documents(text, source, as_text=True)
    if len(documents) > 1:
        raise BadInput(f"{source}: holds {len(documents)} documents; a config is one")
    if documents and isinstance(documents[0], dict) and {"apiVersion", "kind"} <= documents[0].keys():
        raise BadInput(
            f"{source}: is a Kubernetes object; expected an RLightning or RLinf config, "
            "or what launches verl, slime or NeMo-RL, such as a script or a RayJob"
        )
    package = _PACKAGE_LINE.search(text)
    return ConfigFile(documents[0] if documents else {}, package[1] if package else None)
