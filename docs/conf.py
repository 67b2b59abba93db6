"""Sphinx settings. The pages' code is run by ``pytest docs``."""

import orthoreg

project = html_title = "orthoreg"
release = orthoreg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_static_path, html_css_files = ["_static"], ["tables.css"]
html_show_copyright = False
default_role = "code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
