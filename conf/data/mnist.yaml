_target_: regrow.data.classification.Mnist
data_dir: ${data_dir}
batch_size: 256
validation: 0.08
dataset: MNIST  # Or FashionMNIST.
