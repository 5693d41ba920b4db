# The plain stack, with the neuron-switch rescaler before each MLP.
spectral = True
