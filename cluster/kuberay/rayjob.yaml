# One training run on Kubernetes: a head, CPU pods that read and augment, and GPU pods that train. Fill in the lines
# marked EDIT. Deleting it and applying it again resumes the run. docs/clusters.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: headrace
spec:
  entrypoint: >-  # EDIT
    headrace train data.path=s3://lake/photos data.val_fraction=0.01 run.dir=s3://lake/runs/first model=resnet50
    loader.batch_size=1024 shuffle.lanes=2 scale.workers=8 scale.gpus_per_worker=1 cache.dir=/cache cache.disk_bytes=180GB
  backoffLimit: 3  # a lost head is followed by a new cluster, which resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token. KubeRay 1.6 or later makes one for all the pods
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # it only coordinates
        disable-usage-stats: "true"
      template:
        spec:
          serviceAccountName: &account headrace  # EDIT: may use the bucket
          containers:
            - name: head
              image: &image REGISTRY/headrace:TAG  # EDIT: built from the Dockerfile beside this file
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "150"}  # time for a checkpoint
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
          volumes: &volumes
            - name: cache
              emptyDir: {sizeLimit: 200Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "30", memory: 110Gi}
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "44", memory: 170Gi, nvidia.com/gpu: "4"}
                volumeMounts: *mounts
            volumes: *volumes
