# GPU kernels on spot nodes. It adds to values.yaml, and docs/spot-gpus.md gives the command, which fills in GPU_IMAGE.

deployment:
  # Every value must be a string.
  extraEnv:
    EG_PROXIES_KERNELSPECS: |
      python_gpu_managed:
        image_name: GPU_IMAGE
        memory_request: 2Gi
        memory_limit: 8Gi
        shm_size: 1Gi

        node_selector: {kernels: spot-gpu}
        # This list replaces the packaged one, so it repeats the GPU's taint.
        tolerations:
          - {key: kernels, value: spot-gpu, effect: NoSchedule}
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

        cull_idle_timeout: 10m
        wake_timeout: 20m

    EG_PROXIES_MAX_GPUS: "1"
