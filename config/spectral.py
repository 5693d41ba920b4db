# The baseline, with the neuron-switch rescaler before each MLP.
spectral = True
