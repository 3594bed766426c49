"""Homomorphic-encryption inference: a polynomial student model that runs on CKKS ciphertexts.

`student` and `distillation` define and train the model. `packing` and `circuit` compile it to slot
rotations and multiplications, which `evaluator` runs with the primitives in `ckks`. `export`,
`client` and `provider` are the three parties' steps, and exchange the files in `file_formats`.
The config and the command line call this feature `blind`.
"""
