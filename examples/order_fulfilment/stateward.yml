state:
  read_timeout: 10s

policy:
  rules:
    - name: risk
      keys: ["order:*:risk_status"]
      tier: critical # read strongly and fail closed, whatever the caller asks
      ttl: 1h
    - name: warehouse
      keys: ["order:*:warehouse_tasks"]
      tier: degradable # may be released stale
    - name: progress
      keys: ["order:*:split_result", "order:*:current_step"]
      tier: important
