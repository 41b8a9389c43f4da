"""The built-in families, with a module for each kind of value."""
