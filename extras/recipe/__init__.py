"""The recipe of config/quick.py: its model, its n-gram, --adapt and --minutes."""
