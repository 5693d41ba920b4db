# The retuned baseline, a control that the post lacks: three times the weight decay.
program = "stack"
weight_decay *= 3
