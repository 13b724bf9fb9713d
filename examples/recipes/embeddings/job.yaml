name: catalogue-search
command: torchrun embed.py
code: .
packages: ["sentence-transformers[train]>=6.3"]
best: {metric: val/search_cosine_accuracy@1, mode: max}
