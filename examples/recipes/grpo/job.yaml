name: sums
command: torchrun grpo.py
code: .
packages: [trl>=1.21, peft]
