"""Where the bytes of inputs come from: local files, object stores and archives.

`listing` turns INPUT arguments into names, and `inputs` stamps and opens a name of any source.
What the bytes mean is the business of `mrtree.formats`.
"""
