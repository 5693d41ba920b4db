"""Where does shuffling start to pay? reproduce.py --ladder grows the model and its text toward the post's."""
