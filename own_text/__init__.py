"""What prepare.py does with --input. The method needs none of it."""
