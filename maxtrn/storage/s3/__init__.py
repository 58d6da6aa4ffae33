"""Reads and writes S3, and other stores that speak its protocol. s3fs is imported only for the first request.

`place` turns a setting into a `Path` or a `Url`, which has the same methods where they make sense. From the bottom up:
`client` makes requests and retries them, `transfers` moves large files in parts, `urls` has the path class, `mirror`
and `copies` download files for readers that need a disk, and `lease` and `working_copy` keep a run directory in a
bucket.
"""

from maxtrn.storage.s3.urls import Place as Place
from maxtrn.storage.s3.urls import Url as Url
from maxtrn.storage.s3.urls import is_url as is_url
from maxtrn.storage.s3.urls import place as place
