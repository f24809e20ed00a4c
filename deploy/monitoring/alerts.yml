# Gauges and histograms are the whole fleet's in every API process, so they take max. Counters take sum.
groups:
  - name: epcache
    rules:
      - alert: EpcacheDown
        expr: max by (job) (up{job=~"epcache.*"}) == 0 or absent(up{job=~"epcache.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No API process answers /metrics. It is down, its database is, or the scrape's token has expired.

      - alert: EpcacheProcessDown
        expr: up{job=~"epcache.*"} == 0 and on (job) max by (job) (up) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One API process does not answer /metrics, while others do.

      - alert: EpcacheIndexUnreachable
        expr: up{job=~"epcache.*"} == 1 unless on (job, instance) epcache_workers
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An API process answers, but cannot read its database.

      - alert: EpcacheTotalsMissing
        expr: max by (job) (epcache_namespace_info{job=~"epcache.*"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The scrape's token sees only one namespace. Give Prometheus one with the scope metrics.

      - alert: EpcacheNoWorkers
        expr: max by (job) (epcache_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is alive. Hits are served, and every miss is refused.

      - alert: EpcacheQueueStuck
        expr: max by (job) (epcache_queued_jobs) > 0 and max by (job) (epcache_running_jobs) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait and none runs. See /v1/workers for whether any worker has their target.

      - alert: EpcacheBacklog
        expr: max by (job) (epcache_queued_jobs) > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More than 100 jobs wait. Add workers before max_queued_jobs is reached.

      - alert: EpcacheJobsFailing
        expr: max by (job) (epcache_jobs_failed_last_hour) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than ten jobs have failed in an hour. /v1/jobs?status=failed has the causes.

      - alert: EpcacheDeliveriesFailing
        expr: max by (job) (epcache_deliveries_failed_last_hour) > 0
        labels: {severity: warning}
        annotations:
          summary: A registry's model was not compiled, or a call out was given up. See /v1/deliveries.

      - alert: EpcacheFewHits
        expr: >-
          sum by (job) (increase(epcache_lookups_total{result="miss"}[1h])) > 100
          and sum by (job) (rate(epcache_lookups_total{result="miss"}[1h]))
          / sum by (job) (rate(epcache_lookups_total[1h])) > 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Most requests compile. A quota may be too small, or a vendor's version has changed.

      - alert: EpcacheSlowCompiles
        expr: histogram_quantile(0.9, max by (job, target, le) (rate(epcache_compile_seconds_bucket[6h]))) > 2048
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of a target's compiles take over 34 minutes. By default, a step is stopped after 60.
