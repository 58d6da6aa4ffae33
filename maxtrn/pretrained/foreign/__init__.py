"""The checkpoints of NxD, NeMo Megatron for Neuron (NNM) and Megatron-LM."""
