"""The one recursion for chains of discrete states."""
