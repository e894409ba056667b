_name_: random
_target_: regrow.generators.Generator
