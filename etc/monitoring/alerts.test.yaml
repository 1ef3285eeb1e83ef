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
            exp_annotations: &gateway-down
              summary: Prometheus gets no metrics from the gateway.
              description: >-
                Check that the gateway's pod runs, and read the error on Prometheus's Targets page. For a 401, give the
                scrape job the gateway's auth token. For a 404, set the gateway's kernel_manager_class to
                eg_proxies.ManagedMappingKernelManager.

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
            exp_annotations: *gateway-down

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
              summary: a cannot watch pods, so it does not notice when a kernel dies.
              description: >-
                Run `eg-proxies doctor`, and grant any right that it finds missing. If it cannot reach the API server,
                restore the gateway's connection to that. The watch then resumes by itself.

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
              summary: An image keeps failing to start, so further launches of it are refused.
              description: >-
                Run `eg-proxies history --cause launch_failed` to see the error. Correct the image, its name or its pull
                secret. The first launch that works closes the breaker.

  - name: a few failed launches, then many
    interval: 1m
    input_series:
      - {series: 'eg_proxies_launch_failures_total{namespace="eg", reason="quota"}', values: 0x9 3x9 12x9}
      - {series: 'eg_proxies_launch_failures_total{namespace="eg", reason="cancelled"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelLaunchesFailing, eval_time: 19m}
      - alertname: KernelLaunchesFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, reason: quota, severity: warning}
            exp_annotations:
              summary: Launches keep failing with the reason quota.
              description: >-
                Run `eg-proxies history --since 1h` to see whose launches failed. Each record's message names what to
                correct, such as a quota or an image.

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
              summary: Launches keep waiting in the gateway's queue.
              description: >-
                Look at the dashboard's panel "Pending pods". If the pods are unschedulable, add nodes. If the cluster
                has room for more, raise `max_pending_launches`.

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
              summary: Pods of python_managed stay pending with the reason unschedulable.
              description: >-
                Find one with `eg-proxies kernels --kernelspec python_managed --state starting`, and read its events
                with kubectl describe pod. If no node has room, add nodes or lower the kernelspec's requests.

  - name: only deaths from memory count as such
    interval: 1m
    input_series:
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="oom_killed"}', values: 0x9 2x9 9x9}
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="restarted"}', values: 0+5x30}
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="operator"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelsOutOfMemory, eval_time: 19m}
      - alertname: KernelsOutOfMemory
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: Kernels keep running out of memory.
              description: >-
                Run `eg-proxies history --cause oom_killed --since 1h` to see whose they are. A user can raise their own
                limit with %kernel memory. If many users are affected, raise the kernelspec's `memory_limit`.

  - name: lost nodes are a disruption, and culls and an operator's stops are not
    interval: 1m
    input_series:
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="node_lost"}', values: 0x9 2x9 9x9}
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="culled"}', values: 0+5x30}
      - {series: 'eg_proxies_kernel_ends_total{namespace="eg", cause="operator"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelsDisrupted, eval_time: 19m}
      - alertname: KernelsDisrupted
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, cause: node_lost, severity: warning}
            exp_annotations:
              summary: The cluster keeps ending kernels with the cause node_lost.
              description: >-
                Run `eg-proxies history --cause node_lost --since 1h` to see why. Raise `memory_request` if nodes run
                out of memory, set `priority_class` if other pods preempt kernels, or keep kernels off unreliable nodes
                with `node_selector`.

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
              summary: A kernel's deleted pod is not confirmed gone, so its node may not be answering.
              description: >-
                Run `eg-proxies kernels` to see the pod, its node and the reason. Bring that node back or, once you know
                that its machine is off, remove it with kubectl delete node.

  - name: a kernel that is kept awake for a few minutes is normal, and a lasting reason is named
    interval: 1m
    input_series:
      - {series: 'eg_proxies_kernels_kept_awake{namespace="eg", reason="store"}', values: 3x9 0x20}
      - {series: 'eg_proxies_kernels_kept_awake{namespace="eg", reason="room"}', values: 0x4 1x25}
      - {series: 'eg_proxies_kernels_kept_awake{namespace="eg", reason="memory"}', values: 0x30}
    alert_rule_test:
      - {alertname: KernelsKeptAwake, eval_time: 9m}
      - {alertname: KernelsKeptAwake, eval_time: 19m}
      - alertname: KernelsKeptAwake
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, reason: room, severity: warning}
            exp_annotations:
              summary: Idle kernels cannot be saved whole, and keep their pods, with the reason room.
              description: >-
                Nothing is lost, and `eg-proxies kernels` shows whose they are. For store or session, run `eg-proxies
                doctor` and mend that store. For room, free the store's disk, or raise `save_store_limit`,
                `max_save_share` or `max_save_size`. For time, raise `save_timeout`. For memory, add
                the optional role or raise `max_memory_limit`. For value, ask its user to delete the variable
                that is named, and for kernel to interrupt it. To free the pods at a loss, set `max_unsaved_idle`.

  - name: partial saves and one failure are normal, and several failures are not
    interval: 1m
    input_series:
      - {series: 'eg_proxies_saves_total{namespace="eg", outcome="failed"}', values: 0x9 1x9 4x9}
      - {series: 'eg_proxies_saves_total{namespace="eg", outcome="partial"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelSavesFailing, eval_time: 19m}
      - alertname: KernelSavesFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: Saves keep failing, so kernels cannot sleep, and a drain could lose their variables.
              description: >-
                Search the gateway's log for "could not be saved". If the store is full, raise `save_store_limit` or
                free its disk. If saves take too long, raise `save_timeout` or the pod's grace period. If the store
                fails, run `eg-proxies doctor`.

  - name: partial restores and one failure are normal, and several failures are not
    interval: 1m
    input_series:
      - {series: 'eg_proxies_restores_total{namespace="eg", outcome="failed"}', values: 0x9 1x9 4x9}
      - {series: 'eg_proxies_restores_total{namespace="eg", outcome="partial"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: KernelRestoresFailing, eval_time: 19m}
      - alertname: KernelRestoresFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: Saved variables keep failing to be restored.
              description: >-
                Search the gateway's log for "could not be restored". If the store fails, run `eg-proxies doctor`. If
                saves are missing, set `save_location` to a place that every replica shares and that outlasts the
                gateway's pod.

  - name: two replicas see their store go from 70% to 90%, beside a bucket with no bound
    interval: 1m
    input_series:
      - {series: 'eg_proxies_save_store_used_bytes{namespace="eg", instance="a"}', values: 700x19 900x30}
      - {series: 'eg_proxies_save_store_used_bytes{namespace="eg", instance="b"}', values: 700x19 900x30}
      - {series: 'eg_proxies_save_store_capacity_bytes{namespace="eg", instance="a"}', values: 1000x50}
      - {series: 'eg_proxies_save_store_capacity_bytes{namespace="eg", instance="b"}', values: 1000x50}
      - {series: 'eg_proxies_save_store_used_bytes{namespace="bucket", instance="c"}', values: 5000x50}
    alert_rule_test:
      - {alertname: KernelSaveStoreFilling, eval_time: 19m}
      - {alertname: KernelSaveStoreFilling, eval_time: 34m}
      - alertname: KernelSaveStoreFilling
        eval_time: 35m
        exp_alerts:
          - exp_labels: {namespace: eg, severity: warning}
            exp_annotations:
              summary: The store of saves is nearly full, and a kernel that does not fit in it keeps its pod.
              description: >-
                Free or enlarge its disk, or raise `save_store_limit` if you have set it. Otherwise lower
                `suspend_timeout`, so that saves are kept for less long.

  - name: a pool that refills, then one that stays empty, beside a kernelspec with no pool
    interval: 1m
    input_series:
      - {series: 'eg_proxies_warm_pool_size{namespace="eg", kernelspec="pooled"}', values: 2x40}
      - {series: 'eg_proxies_warm_pool_pods{namespace="eg", kernelspec="pooled", state="waiting"}', values: 0x9 1x9 0x20}
      - {series: 'eg_proxies_warm_pool_pods{namespace="eg", kernelspec="pooled", state="starting"}', values: 1x40}
      - {series: 'eg_proxies_warm_pool_size{namespace="eg", kernelspec="plain"}', values: 0x40}
      - {series: 'eg_proxies_warm_pool_pods{namespace="eg", kernelspec="plain", state="waiting"}', values: 0x40}
    alert_rule_test:
      - {alertname: WarmPoolEmpty, eval_time: 19m}
      - {alertname: WarmPoolEmpty, eval_time: 34m}
      - alertname: WarmPoolEmpty
        eval_time: 35m
        exp_alerts:
          - exp_labels: {namespace: eg, kernelspec: pooled, severity: warning}
            exp_annotations:
              summary: The warm pool of pooled has no pod waiting, so every start is a slow one.
              description: >-
                Search the gateway's log for "warm pool". If refills find no room, add nodes or raise the quota. If the
                gateway may not patch pods, add the optional role.

  - name: a few misses, then many, beside a busy pool that serves most of its launches
    interval: 1m
    input_series:
      - {series: 'eg_proxies_warm_pool_hits_total{namespace="eg", kernelspec="pooled"}', values: 0x9 2x20}
      - {series: 'eg_proxies_warm_pool_misses_total{namespace="eg", kernelspec="pooled", reason="limits"}', values: 0x9 5x9 20x9}
      - {series: 'eg_proxies_warm_pool_hits_total{namespace="eg", kernelspec="busy"}', values: 0+10x30}
      - {series: 'eg_proxies_warm_pool_misses_total{namespace="eg", kernelspec="busy", reason="empty"}', values: 0+2x30}
    alert_rule_test:
      - {alertname: WarmPoolMissed, eval_time: 19m}
      - alertname: WarmPoolMissed
        eval_time: 21m
        exp_alerts:
          - exp_labels: {namespace: eg, kernelspec: pooled, reason: limits, severity: warning}
            exp_annotations:
              summary: Launches of pooled keep missing its warm pool with the reason limits.
              description: >-
                If the reason is empty, raise `warm_pool`. If it is unavailable, run `eg-proxies doctor`. Otherwise
                search the gateway's log for "starts cold", and make the kernelspec match what those launches ask for.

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
              summary: a cannot write its history.
              description: >-
                Search the gateway's log for "its history", which names the file and the error. Free that disk, or set
                `history_path` to a file that the gateway can write.
