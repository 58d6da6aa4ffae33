"""S3 and the stores that speak its protocol. Nothing here loads JAX, and s3fs loads with the first request."""

from maxtrn.storage.s3.urls import Place as Place
from maxtrn.storage.s3.urls import Url as Url
from maxtrn.storage.s3.urls import is_url as is_url
from maxtrn.storage.s3.urls import place as place
