"""timm models: construction, preprocessing, the optimised forward pass, and flat weights."""
