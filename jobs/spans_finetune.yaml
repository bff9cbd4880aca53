# The best span scores on EBM-NLP: the encoder learns too. It takes about an hour on one core with bf16.
trainable_layers: all
window: 256
epochs: 3
batch_size: 16
learning_rate: 1.5e-4
dropout: 0.15
tidy_spans: false  # That corpus's spans often include a full stop, and exact-span F1 counts it.
