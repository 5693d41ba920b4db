"""Look inside a trained model: evaluate.py --explain and --tokens."""
