_target_: regrow.criteria.NetWorth
decay: 0.75  # For each event.
noise: ${oc.select:task.lr,0}
