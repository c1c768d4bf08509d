"""Read inputs from files as people keep them. `formats` turns a file into rows, and `columns` a row into an input."""
