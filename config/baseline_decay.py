# The baseline with three times the weight decay, which is enough to stop it overfitting.
program = "stack"
weight_decay *= 3
