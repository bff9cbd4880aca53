# The paper's pre-training, for a million abstracts. Its batches of 4 were the limit of one small GPU.
encoder: google-bert/bert-base-uncased
head: paper
epochs: 3
batch_size: 256
learning_rate: 1.0e-4
head_learning_rate: 1.0e-3
dropout: 0.1
attention_dropout: 0.1
validate_every: 2000
workers: 8
