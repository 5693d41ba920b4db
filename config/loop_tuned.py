# Looping with the best values that we tried: three times the weight decay, or for the scale model, more dropout.
program = "loop"
if scale == "full":
    weight_decay, eval_interval = 0.75, 500
else:
    muon_lr, learning_rate, weight_decay, dropout = 0.005, 0.006, 2.5, 0.3
