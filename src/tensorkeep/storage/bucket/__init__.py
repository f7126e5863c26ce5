"""Folders in an object store, through obstore. Imported on the first URL.

`settings` makes obstore's arguments of the options and the environment. `client` makes each request, and
repeats it for as long as `faults` calls its error a passing one. `folder`, `upload` and `download` are the
`Folder`, the `FileWriter` and the `FileReader` on top of that.
"""
