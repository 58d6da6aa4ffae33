"""One reader for each kind of file that users keep their data in."""
