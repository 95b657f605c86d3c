"""KubeRay's schema of a `RayJob`, restated for the fields that cluster/kuberay/rayjob.yaml uses.

KubeRay generates its schema from the types in `ray-operator/apis/ray/v1` of github.com/ray-project/kuberay. The names,
types and required fields here are those of `rayjob_types.go` at f6ef3f7b and `raycluster_types.go` at 5d8fa478. Any
other field is refused: to use one, look it up there and add it.
"""

from typing import Annotated, Literal

import kubernetes_validate
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel


def _valid_pod(template):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template}
    try:
        kubernetes_validate.validate(pod, "1.34", strict=True)
    except kubernetes_validate.ValidationError as error:
        raise ValueError(error.message) from None
    return template


Count = Annotated[int, Field(ge=0, lt=2**31)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", alias_generator=to_camel)


class Group(Strict):
    ray_start_params: dict[str, str]
    template: Annotated[dict, AfterValidator(_valid_pod)]


class WorkerGroup(Group):
    group_name: str
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1


class AuthOptions(Strict):
    """As in the API reference of KubeRay v1.6.2."""

    mode: Literal["disabled", "token"]


class ClusterSpec(Strict):
    ray_version: str = ""
    auth_options: AuthOptions | None = None
    head_group_spec: Group
    worker_group_specs: list[WorkerGroup] = []


class JobSpec(Strict):
    entrypoint: str = ""
    backoff_limit: Count = 0
    shutdown_after_job_finishes: bool = False
    ttl_seconds_after_finished: Count = 0
    ray_cluster_spec: ClusterSpec

    @model_validator(mode="after")
    def _as_the_operator_checks(self):
        if self.ttl_seconds_after_finished and not self.shutdown_after_job_finishes:
            raise ValueError("ttlSecondsAfterFinished needs shutdownAfterJobFinishes")
        return self


class Metadata(Strict):
    name: str = Field(pattern="^[a-z]([-a-z0-9]*[a-z0-9])?$")


class RayJob(Strict):
    api_version: Literal["ray.io/v1"]
    kind: Literal["RayJob"]
    metadata: Metadata
    spec: JobSpec
