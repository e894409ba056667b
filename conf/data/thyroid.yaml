_target_: regrow.data.classification.Thyroid
data_dir: ${data_dir}
batch_size: 4096
validation: 0.2
