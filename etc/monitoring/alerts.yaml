# Each alert's summary says what is wrong, and its description says what to do. docs/monitoring.md lists them.
groups:
  - name: eg-proxies
    rules:
      - alert: GatewayDown
        expr: up{job="enterprise-gateway"} == 0 or absent(up{job="enterprise-gateway"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus gets no metrics from the gateway.
          description: >-
            Check that the gateway's pod runs, and read the error on Prometheus's Targets page. For a 401, give the
            scrape job the gateway's auth token. For a 404, set the gateway's kernel_manager_class to
            eg_proxies.ManagedMappingKernelManager.

      - alert: KernelWatchDown
        expr: eg_proxies_watch_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot watch pods, so it does not notice when a kernel dies."
          description: >-
            Run `eg-proxies doctor`, and grant any right that it finds missing. If it cannot reach the API server,
            restore the gateway's connection to that. The watch then resumes by itself.

      - alert: KernelBreakerOpen
        expr: sum by (namespace) (eg_proxies_open_breakers) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An image keeps failing to start, so further launches of it are refused.
          description: >-
            Run `eg-proxies history --cause launch_failed` to see the error. Correct the image, its name or its pull
            secret. The first launch that works closes the breaker.

      - alert: KernelLaunchesFailing
        # A launch that was called off leaves nothing to correct.
        expr: sum by (namespace, reason) (increase(eg_proxies_launch_failures_total{reason!="cancelled"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Launches keep failing with the reason {{ $labels.reason }}."
          description: >-
            Run `eg-proxies history --since 1h` to see whose launches failed. Each record's message names what to
            correct, such as a quota or an image.

      - alert: KernelLaunchesQueued
        expr: sum by (namespace) (eg_proxies_queued_launches) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Launches keep waiting in the gateway's queue.
          description: >-
            Look at the dashboard's panel "Pending pods". If the pods are unschedulable, add nodes. If the cluster has
            room for more, raise `max_pending_launches`.

      - alert: KernelPodsPending
        expr: sum by (namespace, kernelspec, reason) (eg_proxies_pending_pods) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods of {{ $labels.kernelspec }} stay pending with the reason {{ $labels.reason }}."
          description: >-
            Find one with `eg-proxies kernels --kernelspec {{ $labels.kernelspec }} --state starting`, and read its
            events with kubectl describe pod. If no node has room, add nodes or lower the kernelspec's requests.

      - alert: KernelsOutOfMemory
        expr: sum by (namespace) (increase(eg_proxies_kernel_ends_total{cause="oom_killed"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Kernels keep running out of memory.
          description: >-
            Run `eg-proxies history --cause oom_killed --since 1h` to see whose they are. A user can raise their own
            limit with %kernel memory. If many users are affected, raise the kernelspec's `memory_limit`.

      - alert: KernelsDisrupted
        expr: sum by (namespace, cause) (increase(eg_proxies_kernel_ends_total{cause=~"evicted|preempted|node_lost"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The cluster keeps ending kernels with the cause {{ $labels.cause }}."
          description: >-
            Run `eg-proxies history --cause {{ $labels.cause }} --since 1h` to see why. Raise `memory_request` if nodes
            run out of memory, set `priority_class` if other pods preempt kernels, or keep kernels off unreliable nodes
            with `node_selector`.

      - alert: KernelDeletionStuck
        # A kernel leaves the state "stopping" at its deletion_timeout, so only this gauge shows a pod that stays.
        expr: sum by (namespace) (eg_proxies_stuck_pods) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A kernel's deleted pod is not confirmed gone, so its node may not be answering.
          description: >-
            Run `eg-proxies kernels` to see the pod, its node and the reason. Bring that node back or, once you know
            that its machine is off, remove it with kubectl delete node.

      - alert: KernelsKeptAwake
        # A kernel tries again by itself, so a passing fault needs nobody.
        expr: sum by (namespace, reason) (eg_proxies_kernels_kept_awake) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Idle kernels cannot be saved whole, and keep their pods, with the reason {{ $labels.reason }}."
          description: >-
            Nothing is lost, and `eg-proxies kernels` shows whose they are. For store or session, run `eg-proxies
            doctor` and mend that store. For room, free the store's disk, or raise `save_store_limit`, `max_save_share`
            or `max_save_size`. For time, raise `save_timeout`. For memory, add the optional role or raise
            `max_memory_limit`. For value, ask its user to delete the variable that is named, and for kernel to
            interrupt it. To free the pods at a loss, set `max_unsaved_idle`.

      - alert: KernelSavesFailing
        # One failure can be the user's own, such as a cell that ignores the interrupt. Each retry counts.
        expr: sum by (namespace) (increase(eg_proxies_saves_total{outcome="failed"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Saves keep failing, so kernels cannot sleep, and a drain could lose their variables.
          description: >-
            Search the gateway's log for "could not be saved". If the store is full, raise `save_store_limit` or free
            its disk. If saves take too long, raise `save_timeout` or the pod's grace period. If the store fails, run
            `eg-proxies doctor`.

      - alert: KernelRestoresFailing
        expr: sum by (namespace) (increase(eg_proxies_restores_total{outcome="failed"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Saved variables keep failing to be restored.
          description: >-
            Search the gateway's log for "could not be restored". If the store fails, run `eg-proxies doctor`. If saves
            are missing, set `save_location` to a place that every replica shares and that outlasts the gateway's pod.

      - alert: KernelSaveStoreFilling
        # Every replica reports the whole store.
        expr: max by (namespace) (eg_proxies_save_store_used_bytes >= 0.8 * eg_proxies_save_store_capacity_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The store of saves is nearly full, and a kernel that does not fit in it keeps its pod.
          description: >-
            Free or enlarge its disk, or raise `save_store_limit` if you have set it. Otherwise lower
            `suspend_timeout`, so that saves are kept for less long.

      - alert: WarmPoolEmpty
        expr: >-
          sum by (namespace, kernelspec) (eg_proxies_warm_pool_pods{state="waiting"}) == 0
          and sum by (namespace, kernelspec) (eg_proxies_warm_pool_size) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The warm pool of {{ $labels.kernelspec }} has no pod waiting, so every start is a slow one."
          description: >-
            Search the gateway's log for "warm pool". If refills find no room, add nodes or raise the quota. If the
            gateway may not patch pods, add the optional role.

      - alert: WarmPoolMissed
        # It fires when one reason alone accounts for more launches than the pool has served.
        expr: >-
          sum by (namespace, kernelspec, reason) (increase(eg_proxies_warm_pool_misses_total[1h])) > 10
          > on (namespace, kernelspec) group_left
          sum by (namespace, kernelspec) (increase(eg_proxies_warm_pool_hits_total[1h]))
        labels: {severity: warning}
        annotations:
          summary: "Launches of {{ $labels.kernelspec }} keep missing its warm pool with the reason {{ $labels.reason }}."
          description: >-
            If the reason is empty, raise `warm_pool`. If it is unavailable, run `eg-proxies doctor`. Otherwise search
            the gateway's log for "starts cold", and make the kernelspec match what those launches ask for.

      - alert: KernelHistoryFailing
        expr: increase(eg_proxies_history_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its history."
          description: >-
            Search the gateway's log for "its history", which names the file and the error. Free that disk, or set
            `history_path` to a file that the gateway can write.
