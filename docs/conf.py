"""The documentation site. Build it with `sphinx-build -W docs build/site`."""

project = "bvdjax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
myst_fence_as_directive = ["math"]
default_role = "code"  # docstrings put code in single backticks

autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_member_order = "bysource"
napoleon_use_ivar = True
