groups:
  - name: eg-proxies
    rules:
      - alert: GatewayDown
        expr: up{job="enterprise-gateway"} == 0 or absent(up{job="enterprise-gateway"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No metrics from the gateway. Check its pod, its auth token and its kernel_manager_class.

      - alert: KernelWatchDown
        expr: eg_proxies_watch_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot watch pods, so deaths go unnoticed. Run eg-proxies doctor there."

      - alert: KernelBreakerOpen
        expr: sum by (namespace) (eg_proxies_open_breakers) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An image keeps failing and its launches are refused. See eg-proxies history --cause launch_failed.

      - alert: KernelLaunchesFailing
        expr: sum by (namespace, reason) (increase(eg_proxies_launch_failures_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Launches fail with {{ $labels.reason }}. See eg-proxies history --cause launch_failed."

      - alert: KernelLaunchesQueued
        expr: sum by (namespace) (eg_proxies_queued_launches) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Launches keep waiting in the queue. Add headroom, or raise max_pending_launches.

      - alert: KernelPodsPending
        expr: sum by (namespace, kernelspec, reason) (eg_proxies_pending_pods) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods of {{ $labels.kernelspec }} stay pending with {{ $labels.reason }}."

      - alert: KernelsOutOfMemory
        expr: sum by (namespace) (increase(eg_proxies_kernel_ends_total{cause="oom_killed"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Kernels keep running out of memory. See eg-proxies history --cause oom_killed.

      - alert: KernelsDisrupted
        expr: sum by (namespace, cause) (increase(eg_proxies_kernel_ends_total{cause=~"evicted|preempted|node_lost"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The cluster keeps ending kernels. See eg-proxies history --cause {{ $labels.cause }}."

      - alert: KernelDeletionStuck
        # A kernel leaves the state "stopping" at its deletion_timeout, so only this gauge shows a pod that stays.
        expr: sum by (namespace) (eg_proxies_stuck_pods) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The deletion of a kernel's pod is not confirmed, so its node may not be answering. See eg-proxies kernels.

      - alert: KernelHistoryFailing
        expr: increase(eg_proxies_history_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its history. Check the disk under history_path."
