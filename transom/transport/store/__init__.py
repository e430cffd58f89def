"""The store that workers share. It is only a cache: slow, absent or corrupt means a miss."""
