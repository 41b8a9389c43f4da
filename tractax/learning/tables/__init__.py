"""Tables that no model describes yet: reading one, and how its columns depend on each other."""
