# promtool test rules etc/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: a gateway that stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="enterprise-gateway"}', values: 1x9 0x20}
    alert_rule_test:
      - {alertname: GatewayDown, eval_time: 14m}
      - alertname: GatewayDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: enterprise-gateway, severity: critical}
            exp_annotations:
              summary: No metrics from the gateway. Check its pod, its auth token and its kernel_manager_class.

  - name: a gateway with no pod
    interval: 1m
    input_series:
      - {series: 'up{job="cadvisor"}', values: 1x20}
    alert_rule_test:
      - {alertname: GatewayDown, eval_time: 4m}
      - alertname: GatewayDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: enterprise-gateway, severity: critical}
            exp_annotations:
              summary: No metrics from the gateway. Check its pod, its auth token and its kernel_manager_class.

  - name: a watch that drops briefly, then for good
    interval: 1m
    input_series:
      - {series: 'eg_proxies_watch_up{namespace="eg", instance="a"}', values: 0x2 1x6 0x20}
    alert_rule_test:
      - {alertname: KernelWatchDown, eval_time: 14m}
      - alertname: KernelWatchDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: eg, instance: a, severity: critical}
            exp_annotations:
              summary: a cannot watch pods, so deaths go unnoticed. Run eg-proxies doctor there.

  - name: a breaker that does not close by itself
    interval: 1m
    input_series:
      - {series: 'eg_proxies_open_breakers{namespace="eg"}', values: 1x3 0x5 1x20}
    alert_rule_test:
      - {alertname: KernelBreakerOpen, eval_time: 14m}
      - alertname: KernelBreakerOpen
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: critical}
            exp_annotations:
              summary: An image keeps failing and its launches are refused. See eg-proxies history --cause launch_failed.

  - name: a few failed launches, then many
    interval: 1m
    input_series:
      - {series: 'eg_proxies_launch_failures_total{namespace="eg", reason="quota"}', values: 0x9 3x9 12x9}
    alert_rule_test:
      - {alertname: KernelLaunchesFailing, eval_time: 19m}
      - alertname: KernelLaunchesFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, reason: quota, severity: warning}
            exp_annotations:
              summary: Launches fail with quota. See eg-proxies history --cause launch_failed.

  - name: a burst drains, then a queue stays
    interval: 1m
    input_series:
      - {series: 'eg_proxies_queued_launches{namespace="eg"}', values: 30x2 0x6 4x20}
    alert_rule_test:
      - {alertname: KernelLaunchesQueued, eval_time: 14m}
      - alertname: KernelLaunchesQueued
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: Launches keep waiting in the queue. Add headroom, or raise max_pending_launches.

  - name: pods wait longer than a node takes to boot
    interval: 1m
    input_series:
      - {series: 'eg_proxies_pending_pods{namespace="eg", kernelspec="python_managed", reason="unschedulable"}', values: 1x20}
    alert_rule_test:
      - {alertname: KernelPodsPending, eval_time: 9m}
      - alertname: KernelPodsPending
        eval_time: 10m
        exp_alerts:
          - exp_labels: {namespace: eg, kernelspec: python_managed, reason: unschedulable, severity: warning}
            exp_annotations:
              summary: Pods of python_managed stay pending with unschedulable.

  - name: only deaths from memory count as such
    interval: 1m
    input_series:
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="oom_killed"}', values: 0x9 2x9 9x9}
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="restarted"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelsOutOfMemory, eval_time: 19m}
      - alertname: KernelsOutOfMemory
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: Kernels keep running out of memory. See eg-proxies history --cause oom_killed.

  - name: lost nodes are a disruption and culls are not
    interval: 1m
    input_series:
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="node_lost"}', values: 0x9 2x9 9x9}
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="culled"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelsDisrupted, eval_time: 19m}
      - alertname: KernelsDisrupted
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, cause: node_lost, severity: warning}
            exp_annotations:
              summary: The cluster keeps ending kernels. See eg-proxies history --cause node_lost.

  - name: a deletion that is confirmed late, then one that never is
    interval: 1m
    input_series:
      - {series: 'eg_proxies_stuck_pods{namespace="eg", instance="a"}', values: 1x3 0x5 1x20}
      - {series: 'eg_proxies_stuck_pods{namespace="eg", instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: KernelDeletionStuck, eval_time: 3m}
      - {alertname: KernelDeletionStuck, eval_time: 14m}
      - alertname: KernelDeletionStuck
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: The deletion of a kernel's pod is not confirmed, so its node may not be answering. See eg-proxies kernels.

  - name: one lost record
    interval: 1m
    input_series:
      - {series: 'eg_proxies_history_failures_total{namespace="eg", instance="a"}', values: 0x9 1x9}
    alert_rule_test:
      - {alertname: KernelHistoryFailing, eval_time: 9m}
      - alertname: KernelHistoryFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {namespace: eg, instance: a, severity: warning}
            exp_annotations:
              summary: a cannot write its history. Check the disk under history_path.
