# Looping with the best values of our search: more dropout than config/cpu.py has. Full scale is not tuned.
program = "loop"
if scale == "cpu":
    muon_lr, learning_rate, weight_decay, dropout = 0.005, 0.006, 2.5, 0.3
