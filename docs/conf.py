"""Sphinx's settings. Its source is the checkout, so that it checks the README's links too."""

import sys
from pathlib import Path

from sphinx.ext.autodoc.mock import mock

import hvdbind

sys.path.insert(0, str(Path(__file__).parent / "reference"))

project = "hvdbind"
release = hvdbind.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "public_names"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build"]  # which spares a walk through the environments
myst_heading_anchors = 4

html_theme = "furo"
html_show_copyright = False
html_copy_source = False

default_role = "py:obj"  # a name in backticks links to its entry, if it has one
toc_object_entries_show_parents = "hide"
autodoc_inherit_docstrings = False  # or a callback's hooks would show Keras's text
autodoc_typehints = "none"

# The other bindings look into their frameworks on import, and so need the real ones. MXNet cannot
# be installed beside JAX, since they need different versions of NumPy.
autodoc_mock_imports = ["mxnet", "pyspark", "ray"]
with mock(autodoc_mock_imports):
    import mxnet

    mxnet.__version__ = "1.9.1"
    import hvdbind.mxnet
