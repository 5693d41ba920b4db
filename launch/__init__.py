"""What train.py does before its first step."""
