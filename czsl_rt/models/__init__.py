"""CLIP with adapter sites, DRPT and CAILA on top of it, their fused form, and checkpoints."""
