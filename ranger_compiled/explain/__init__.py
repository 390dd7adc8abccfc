"""Ways to see each stage of the update. Nothing that steps imports this package."""
