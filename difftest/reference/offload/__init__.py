"""A reference whose weights stay in files, and are read for one operation at a time."""
