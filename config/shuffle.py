# Shuffling: 4 to 32 blocks, sampled with replacement.
program = "shuffle"
