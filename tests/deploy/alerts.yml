# For `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yml]

tests:
  - name: a busy, healthy fleet with one brief restart
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x180}
      - {series: 'up{job="epcache", instance="b"}', values: 1x170 0x9}
      - {series: 'up{job="other", instance="c"}', values: 0x180}
      - {series: 'epcache_workers{job="epcache", instance="a"}', values: 2x180}
      - {series: 'epcache_workers{job="epcache", instance="b"}', values: 2x170}
      - {series: 'epcache_queued_jobs{job="epcache", instance="a"}', values: 60x180}
      - {series: 'epcache_queued_jobs{job="epcache", instance="b"}', values: 60x180}
      - {series: 'epcache_running_jobs{job="epcache", instance="a"}', values: 4x180}
      - {series: 'epcache_lookups_total{job="epcache", instance="a", result="hit"}', values: 0+50x180}
      - {series: 'epcache_lookups_total{job="epcache", instance="a", result="miss"}', values: 0+5x180}
      - {series: 'epcache_compile_seconds_bucket{job="epcache", target="t", le="2048.0"}', values: 0+5x180}
      - {series: 'epcache_compile_seconds_bucket{job="epcache", target="t", le="4096.0"}', values: 0+5x180}
      - {series: 'epcache_compile_seconds_bucket{job="epcache", target="t", le="+Inf"}', values: 0+5x180}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 3h, exp_samples: []}

  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="EpcacheDown"}', value: 1}]}

  - name: one process goes, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 0x30}
      - {series: 'up{job="epcache", instance="b"}', values: 1x20 0x9}
      - {series: 'epcache_workers{job="epcache", instance="b"}', values: 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="EpcacheProcessDown"}', value: 1}]}
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="EpcacheDown"}', value: 1}]}

  - name: only the counters are there
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="EpcacheIndexUnreachable"}', value: 1}]}

  - name: the token is a namespace's
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x20}
      - {series: 'epcache_workers{job="epcache", instance="a"}', values: 1x20}
      - {series: 'epcache_namespace_info{job="epcache", instance="a", name="default"}', values: 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="EpcacheTotalsMissing"}', value: 1}]}

  - name: the workers go, and their successors lack a target
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x20}
      - {series: 'epcache_workers{job="epcache", instance="a"}', values: 0x10 1x9}
      - {series: 'epcache_queued_jobs{job="epcache", instance="a"}', values: 1x20}
      - {series: 'epcache_running_jobs{job="epcache", instance="a"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="EpcacheNoWorkers"}', value: 1}]}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="EpcacheQueueStuck"}', value: 1}]}

  - name: too much work
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x180}
      - {series: 'epcache_workers{job="epcache", instance="a"}', values: 1x180}
      - {series: 'epcache_queued_jobs{job="epcache", instance="a"}', values: 101x40 0x140}
      - {series: 'epcache_lookups_total{job="epcache", instance="a", result="hit"}', values: 0+1x180}
      - {series: 'epcache_lookups_total{job="epcache", instance="a", result="miss"}', values: 0+5x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="EpcacheBacklog"}', value: 1}]}
      - {expr: *firing, eval_time: 3h, exp_samples: [{labels: '{alertname="EpcacheFewHits"}', value: 1}]}

  - name: half of the compiles take most of an hour
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x30}
      - {series: 'epcache_workers{job="epcache", instance="a"}', values: 1x30}
      - {series: 'epcache_compile_seconds_bucket{job="epcache", target="t", le="2048.0"}', values: 0+1x30}
      - {series: 'epcache_compile_seconds_bucket{job="epcache", target="t", le="4096.0"}', values: 0+2x30}
      - {series: 'epcache_compile_seconds_bucket{job="epcache", target="t", le="+Inf"}', values: 0+2x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="EpcacheSlowCompiles"}', value: 1}]}

  - name: a delivery fails, and later many jobs
    interval: 1m
    input_series:
      - {series: 'up{job="epcache", instance="a"}', values: 1x40}
      - {series: 'epcache_workers{job="epcache", instance="a"}', values: 1x40}
      - {series: 'epcache_deliveries_failed_last_hour{job="epcache", instance="a"}', values: 1x20 0x19}
      - {series: 'epcache_jobs_failed_last_hour{job="epcache", instance="a"}', values: 10x20 11x19}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="EpcacheDeliveriesFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="EpcacheJobsFailing"}', value: 1}]}
