# The paper's four settings on the default head, in minutes on a laptop.
trials: 10
space:
  strategy: {grid: [none, li, lis, lisa, lisaas]}
  noise_fraction: {choice: [0, 0.3, 1, 2]}
  dropout: {uniform: [0.1, 0.6]}
  threshold: {uniform: [0.1, 0.9]}
  epochs: {choice: [6]}  # Not under `config`, so that the trial of the defaults keeps its own.
