_target_: regrow.criteria.NetWorth
decay: 0.9  # For each event.
step_size: ${oc.select:task.lr,0}
margin: 4  # How many times its noise a weight must be worth.
