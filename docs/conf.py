"""Sphinx's settings for the manual."""

import re

project = "regrow"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "regrow", False
html_static_path, html_css_files = ["_static"], ["manual.css"]
myst_heading_anchors = 3
default_role, highlight_language = "code", "none"
autodoc_inherit_docstrings, autodoc_typehints = False, "description"


def _escape_bars(app, what, name, obj, options, lines):
    """In a docstring |w| is a magnitude, which reStructuredText would take for a substitution."""
    for place, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[place] = re.sub(r"(`[^`]*`)|\|", lambda found: found[1] or r"\|", line)


def setup(app):
    app.connect("autodoc-process-docstring", _escape_bars)
