_target_: regrow.generators.Generator
