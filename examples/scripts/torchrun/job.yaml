command: torchrun train.py --epochs 10 --out $PACELINE_OUTPUT
code: .
metrics: {val/accuracy: 'valid accuracy (\S+)'}
resources: {devices: 2}
