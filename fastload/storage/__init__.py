"""Object storage: URLs, requests that are retried, and a cache on the local disk."""
