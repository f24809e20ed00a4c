rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard take each job whose name starts with epcache for one deployment.
  - job_name: epcache
    authorization:
      # epcache token create prometheus --scope metrics --expires never > epcache-token
      credentials_file: epcache-token
    # Each API process, not their load balancer: the counters are a process's own. Workers have no port.
    static_configs:
      - targets: ["127.0.0.1:8000"]
