"""One file for each format that users keep their data in. `table.FORMATS` lists them, and `records` has their types."""
