"""The second stage: evidence about candidate concepts, and the network that weighs it."""
