# 4 to 32 blocks, drawn with replacement.
program = "shuffle"
