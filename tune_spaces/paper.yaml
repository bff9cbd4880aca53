# The paper's model and its search: ten even steps each for dropout and threshold. Meant for GPUs.
trials: 60
config:
  head: paper
  epochs: 150
  patience: 15
space:
  strategy: {choice: [none, li, lis, lisa, lisaas]}
  noise_fraction: {choice: [0, 0.3, 1, 2]}
  dropout: {choice: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
  threshold: {grid: [0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95]}
