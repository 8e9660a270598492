"""Sphinx's settings. The source folder is the repository's root, so links work on GitHub too."""

import torch_tpu  # noqa: F401 (adds torch.tpu, for autodoc to find)

project = html_title = "torch_tpu"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx_copybutton", "sphinx_external_toc"]

include_patterns = ["*.md", "docs/*.md", "notebooks/*.py"]
exclude_patterns = [".*", "build"]
external_toc_path = "docs/toc.yml"
myst_heading_anchors = 3

# Jupytext converts each marimo file to a Jupyter notebook, and MyST-NB runs that notebook.
nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:marimo"}]}
nb_execution_timeout = 600
nb_execution_raise_on_error = True
nb_merge_streams = True
nb_output_stderr = "remove"

# Docstrings put code between single backticks, as Markdown does.
default_role = "code"
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
