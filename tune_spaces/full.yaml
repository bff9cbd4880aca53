# All that matters to the default head, including how much of the encoder to train.
trials: 60
space:
  strategy: {choice: [none, li, lis, lisa, lisaas]}
  noise_fraction: {uniform: [0, 2]}
  dropout: {uniform: [0, 0.6]}
  threshold: {uniform: [0.1, 0.9]}
  trainable_layers: {choice: [0, 2, all]}
  learning_rate: {loguniform: [1.0e-5, 3.0e-4], when: {trainable_layers: [2, all]}}
  head_learning_rate: {loguniform: [2.0e-3, 3.0e-2]}
  batch_size: {choice: [16, 32, 64]}
  epochs: {choice: [4, 8, 16]}
