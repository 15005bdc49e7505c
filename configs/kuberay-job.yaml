# The nightly sweep as a KubeRay job, on GPU groups that scale from zero. The image has only Ray.
#
#   pip wheel --no-deps --wheel-dir dist . && zip -r dist/kernels.zip configs    # put both where the pods can fetch them
#   kubectl create secret generic kernelfarm --from-literal=db=postgresql://farm:PASSWORD@postgres/farm
#   kubectl apply -f configs/kuberay-job.yaml
#
# Edit the two addresses in runtimeEnvYAML, and the worker group. The cluster is deleted afterwards, so the store must
# be Postgres. For the target `c`, the image also needs a C compiler.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kernelfarm-nightly
spec:
  # Ray unpacks the one folder of kernels.zip as the job's working folder.
  entrypoint: python -m farm.launch sweep nightly.toml --devices 8 --wait 20m
  # The workers inherit the job's packages.
  runtimeEnvYAML: |
    working_dir: https://files.example.com/kernels.zip
    pip:
      - kernelfarm[cuda,learn,postgres] @ https://files.example.com/kernelfarm-0.1.0-py3-none-any.whl
    config:
      setup_timeout_seconds: 1800
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # its cores are the coordinator's
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray-head
              image: rayproject/ray:2.61.0-py311
              env:
                - name: FARM_DB
                  valueFrom:
                    secretKeyRef: { name: kernelfarm, key: db }
              resources:
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: a100
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          # The autoscaler knows a group's GPU model only from this.
          resources: '"{\"accelerator_type:A100\": 1}"'
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: rayproject/ray:2.61.0-py311-gpu
                resources:
                  limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
