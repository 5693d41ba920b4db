"""What the post's scripts need besides the method itself: files, flags, devices, evaluation and the log."""

from support import imported  # noqa: F401  (every script imports this package, so it sees their files in time)
