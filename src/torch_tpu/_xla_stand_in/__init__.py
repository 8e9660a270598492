"""The folder that `xla_compat.install` puts on the search path."""
