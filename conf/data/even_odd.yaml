_target_: regrow.data.mnist.EvenOdd
data_dir: ${data_dir}
shrink: resize  # Or crop, as the thesis is written.
dataset: MNIST  # Or FashionMNIST.
