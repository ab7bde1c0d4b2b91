"""Stands in for packages that need a GPU to install, and have no part in placing actors."""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{each}.") for each in self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*names):
    """From now on, this process can import these modules and any module below them."""
    sys.meta_path.insert(0, _Finder(names))
