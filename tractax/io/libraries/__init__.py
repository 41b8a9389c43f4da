"""Conversion to and from other libraries. Each is imported only when it is used."""
