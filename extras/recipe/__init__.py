"""The tuned recipe of config/quick.py: its model, its n-gram, --adapt and --minutes."""
