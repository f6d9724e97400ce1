"""Builds the manual as a site: `sphinx-build -W -c docs . build/site`.

The source folder is the repository's root, so that links among the README, the pages and the notebooks are the same
here as on a git host.
"""

import re

import typer
from sphinx.util.docutils import SphinxDirective

import scalegnn
from scalegnn.cli.app import app as commands

project = html_title = "scalegnn"
release = scalegnn.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]

root_doc = "docs/index"
include_patterns = ["README.md", "docs/*", "notebooks/*"]
exclude_patterns = [".*", "build", "docs/site"]

myst_heading_anchors = 3
myst_fence_as_directive = ["mermaid"]
smartquotes = False  # they would turn the dashes of a flag into one
nb_execution_mode = "off"  # the notebooks are saved with their outputs
nb_merge_streams = True

default_role = "code"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = html_copy_source = False
html_static_path = ["site"]
html_css_files = ["manual.css"]
templates_path = ["site"]
html_additional_pages = {"index": "redirect.html"}


def list_options(app, what, name, thing, options, lines):
    """Turns the lines that `options.documented` adds to a docstring into a list."""
    option = re.compile(r" +(\w+=\S+): (.*)")
    listed = []
    for line in lines:
        if found := option.fullmatch(line):
            listed += ["", f"- `{found[1]}`: {found[2]}"]
        else:
            listed.append(line)
    lines[:] = listed


def as_text(help_text):
    """Only its backticks are Markdown."""
    return re.sub(r"[][*_<>|&\\]", r"\\\g<0>", help_text)


def flag_row(flag):
    names = [flag.metavar] if flag.param_type_name == "argument" else [*flag.opts, *flag.secondary_opts]
    has_default = flag.default is not None and not isinstance(flag.default, bool)
    default = "required" if flag.required else as_text(str(flag.default)) if has_default else ""
    return f"| {', '.join(f'`{name}`' for name in names)} | {default} | {as_text(flag.help or '')} |"


class Flags(SphinxDirective):
    """A table for each group of each command's flags. A group that several commands share is listed once."""

    def run(self):
        lines, anchors = [], {}
        for name, command in typer.main.get_command(commands).commands.items():
            groups = {None: []}
            for flag in command.params:
                groups.setdefault(flag.rich_help_panel, []).append(flag_row(flag))
            lines += [f"## scalegnn {name}", "", as_text(command.help), ""]
            for title, rows in groups.items():
                if title and tuple(rows) in anchors:
                    lines += [f"- It also takes the [{title.lower()} flags](#{anchors[tuple(rows)]}).", ""]
                    continue
                if title:
                    anchors[tuple(rows)] = f"{name}-{title.lower()}-flags"
                    lines += [f"({anchors[tuple(rows)]})=", f"### {title} flags", ""]
                lines += ["| Flag | Default | Meaning |", "|---|---|---|", *rows, ""]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def setup(app):
    app.connect("autodoc-process-docstring", list_options, priority=400)  # before napoleon
    app.add_directive("flags", Flags)
