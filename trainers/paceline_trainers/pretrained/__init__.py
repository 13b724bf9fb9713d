"""Fine-tuning of pretrained models. This is all that imports transformers and peft, and only its own jobs import it."""

import os

# Else transformers may fetch compiled kernels from the hub, which is remote code.
os.environ["USE_HUB_KERNELS"] = "NO"
