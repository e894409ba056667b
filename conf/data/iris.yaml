_target_: regrow.data.classification.Iris
batch_size: 128
validation: 0.25
