# A head, CPU nodes that read and augment, and GPU nodes that train. Fill in the lines marked EDIT, and run `ray up`
# from the checkout's top folder. docs/clusters.md goes from there to `ray down`.
cluster_name: headrace
max_workers: 20
upscaling_speed: 10
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2  # EDIT: the bucket's
  availability_zone: us-west-2a  # EDIT. One zone, since traffic between zones is billed
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/headrace.pem  # EDIT

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it only coordinates
    node_config:
      InstanceType: m6i.2xlarge
      <<: &every_node
        ImageId: ami-EDIT  # Ubuntu 24.04 with NVIDIA's driver 580 or later, such as AWS's Deep Learning Base GPU AMI
        KeyName: headrace  # EDIT: an EC2 key pair, whose private key is named under `auth`
        # Your own group, since the one that Ray would make opens SSH to the world.
        SecurityGroupIds: [sg-EDIT]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
      IamInstanceProfile: {Name: headrace-head}  # EDIT: may use the bucket, and launch the workers

  cpu:
    min_workers: 1
    max_workers: 16
    resources: {}
    labels: {headrace/role: data}
    node_config:
      <<: *every_node
      InstanceType: m6id.8xlarge  # `d`: it has local NVMe
      IamInstanceProfile: {Name: headrace-worker}  # EDIT: may use the bucket
      InstanceMarketOptions: {MarketType: spot}  # losing one costs only time. Remove the line for on-demand

  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {headrace/role: train}
    node_config:
      <<: *every_node
      InstanceType: g6.12xlarge  # four GPUs
      IamInstanceProfile: {Name: headrace-worker}  # EDIT
      # InstanceMarketOptions: {MarketType: spot}  # losing one costs the steps since the last checkpoint

# Each by name, since Ray hashes all that is in a mounted folder, even an excluded `.venv`.
file_mounts:
  ~/headrace/app: app
  ~/headrace/cluster: cluster
  ~/headrace/conf: conf
  ~/headrace/headrace: headrace
  ~/headrace/pipelines: pipelines
  ~/headrace/train: train
  ~/headrace/Makefile: Makefile
  ~/headrace/README.md: README.md
  ~/headrace/constraints.txt: constraints.txt
  ~/headrace/hatch_build.py: hatch_build.py
  ~/headrace/pyproject.toml: pyproject.toml
rsync_exclude: [__pycache__, kernel/lib]

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update -qq
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq make python3-venv
  - ~/headrace/cluster/install
head_setup_commands:
  - pip install --quiet --constraint ~/headrace/constraints.txt boto3
worker_setup_commands:
  - ~/headrace/cluster/cache-on-nvme

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n $(ulimit -Hn); RAY_JOB_STOP_WAIT_TIME_S=150
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n $(ulimit -Hn); ray start --address=$RAY_HEAD_IP:6379
