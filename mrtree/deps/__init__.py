"""What a result depends on. Every cache key is made in this package."""
