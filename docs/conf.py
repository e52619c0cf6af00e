"""Settings of the docs site: ``make docs``."""

project = "jaxsparse"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True
