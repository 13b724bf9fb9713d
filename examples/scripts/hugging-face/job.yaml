command: python train.py
code: .
packages: [transformers, accelerate]
