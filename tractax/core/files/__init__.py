"""The text of files, and tables that are kept in them."""
