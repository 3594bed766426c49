"""SEDA: heads on a ViT's intermediate tokens, their ensemble, and a distilled student."""
