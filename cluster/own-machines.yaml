# A cluster of your own machines. Fill in the lines marked EDIT, and run `ray up` from the checkout's top folder.
# docs/clusters.md goes from there to `ray down`.
cluster_name: headrace

provider:
  type: local
  head_ip: 192.0.2.10  # EDIT
  worker_ips: [192.0.2.11, 192.0.2.12, 192.0.2.13]  # EDIT. Those with GPUs train; the others read and augment

auth:
  ssh_user: ubuntu  # EDIT
  ssh_private_key: ~/.ssh/headrace  # EDIT. The head gets a copy, so make a key for this cluster alone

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
  - ~/headrace/cluster/install

# A machine may keep options of its own for `ray start` in ~/.ray-options, such as --num-cpus=0 for a head that should
# only coordinate, or --labels=headrace/role=train for a trainer with no GPU.
# Ray 2.61's autoscaler v2 counts the head as a worker here, and would leave one machine out.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n $(ulimit -Hn); RAY_JOB_STOP_WAIT_TIME_S=150 RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml $(cat ~/.ray-options 2>/dev/null)
worker_start_ray_commands:
  - ray stop
  - ulimit -n $(ulimit -Hn); ray start --address=$RAY_HEAD_IP:6379 $(cat ~/.ray-options 2>/dev/null)
