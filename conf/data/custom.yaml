# Your own LightningDataModule: data=custom data._target_=my.Module +data.ARGUMENT=VALUE
_target_: ???
