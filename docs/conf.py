"""Sphinx settings."""

import sksegment

project = "sksegment"
release = sksegment.__version__
copyright = "2027, the sksegment developers"

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "matplotlib.sphinxext.plot_directive",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
default_role = "literal"

autodoc_typehints = "none"
templates_path = ["_templates"]
numpydoc_show_class_members = False

plot_formats = ["svg"]
plot_html_show_formats = False
plot_html_show_source_link = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples/gallery",
    "gallery_dirs": "gallery",
    "within_subsection_order": "FileNameSortKey",
    "capture_repr": (),
    "download_all_examples": False,
}

html_theme = "pydata_sphinx_theme"
html_title = "sksegment"
html_theme_options = {"show_toc_level": 2}
html_sidebars = {"index": [], "benchmarks": [], "changelog": []}
