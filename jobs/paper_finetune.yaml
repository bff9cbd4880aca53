# The paper's best model. Give --encoder the result of paper_pretrain.yaml. `experiments` takes this file too.
head: paper
strategy: lisaas
noise_fraction: 1.0
epochs: 150
patience: 15
batch_size: 32
learning_rate: 3.0e-5
head_learning_rate: 1.0e-3
dropout: 0.1
attention_dropout: 0.1
