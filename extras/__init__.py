"""Everything beyond the post. The post's configs run with this folder deleted."""
