# The control that the post lacks: the baseline, with three times the weight decay.
program = "stack"
weight_decay *= 3
