"""`transom plan`: the production router, schedulers and caches on a virtual clock."""
