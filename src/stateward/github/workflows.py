"""Fills in the templates of the workflows that `stateward init` writes."""

from collections.abc import Mapping

CHECKOUT = "actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2"


def render(template: str, values: Mapping[str, object]) -> str:
    """`template` is a path in this package. It names a value as `<< name >>`: `{{` is GitHub's."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stateward", "."),
        undefined=jinja2.StrictUndefined,
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(values, checkout=CHECKOUT)
