"""A run's folder, log and source; starting and resuming; records, jobs and their tables."""
