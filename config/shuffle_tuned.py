# Shuffling with the best values of our search, which equal those of config/cpu.py. Full scale is not tuned.
program = "shuffle"
if scale == "cpu":
    muon_lr, learning_rate, weight_decay, dropout = 0.005, 0.006, 2.5, 0.2
