# Shuffling with a lower Muon learning rate and six times the weight decay. This trained pretrained/shuffle_tuned.pt.
program = "shuffle"
if scale == "full":  # config/cpu.py already has shuffling's best values for the scale model
    muon_lr, weight_decay, eval_interval = 0.006, 1.5, 500
