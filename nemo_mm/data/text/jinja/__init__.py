"""Follow a Jinja chat template, for `conv_template=auto` and `conv_template=FILE.jinja`."""
