# The baseline with a lower Muon learning rate and ten times the weight decay: the control for the tuned methods.
program = "stack"
if scale == "full":  # config/cpu.py already has the best values for the scale model
    muon_lr, weight_decay, eval_interval = 0.006, 2.5, 500
